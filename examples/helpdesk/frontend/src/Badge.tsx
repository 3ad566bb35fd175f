import type { Schemas } from "./api";

type State = Schemas["Summary"]["state"];

const FOR_CUSTOMERS: Record<State, string> = {
  queued: "Waiting for the assistant",
  working: "Working on it",
  review: "Staff are checking a reply",
  sending: "Sending a mail",
  unknown: "Mail not confirmed",
  answered: "Answered",
  with_staff: "With our staff",
  closed: "Closed",
};
const FOR_STAFF: Record<State, string> = { ...FOR_CUSTOMERS, review: "Needs approval", with_staff: "Needs a person" };

export const NEEDS_STAFF: State[] = ["review", "unknown", "with_staff"];

export function Badge({ state, isStaff }: { state: State; isStaff: boolean }) {
  return <span className={`badge ${state}`}>{(isStaff ? FOR_STAFF : FOR_CUSTOMERS)[state]}</span>;
}
