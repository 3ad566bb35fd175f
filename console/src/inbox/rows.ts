// The rows on show. One keeps its place until the list is tidied, so nothing moves under the pointer.
import type { Schemas } from "@counterfoil/client";
import { leadOf } from "../cards/question/reading";

export type Item = Schemas["InboxItem"];

export interface Row extends Item {
  /** Its address under `/inbox`. */
  path: string;
  isGone: boolean;
}

export const KINDS: Record<Item["kind"], string> = {
  approval: "Approval",
  doubtful: "Doubtful call",
  question: "Question",
  effect: "Unknown outcome",
  stuck: "Stuck undo",
};

const pathOf = ({ kind, id }: Item) => `${kind === "doubtful" ? "approval" : kind}/${id}`;

export const rowOf = (item: Item): Row => ({ ...item, path: pathOf(item), isGone: false });

/** An approver may have changed its values, and an outcome must never stand beside those that were not sent. */
export const asDecided = (row: Row, decided?: Schemas["Approval"] | null): Row =>
  decided ? { ...row, summary: decided.summary, arguments: decided.arguments, asked: decided.asked } : row;

/** The words that lead a row: the effect's own sentence, or what a question asks. */
export const titleOf = ({ summary, name, question }: Item) => summary ?? name ?? leadOf(question);

/**
 * Bring the rows up to date with the pages that were read, which are the whole list if `isWhole`. What has gone is
 * marked. What has come is added if it belongs at the end, and is otherwise `held`, since it would push rows down.
 */
export function merge(shown: Row[], read: Item[], isWhole: boolean) {
  const live = new Map(read.map((it) => [pathOf(it), rowOf(it)]));
  const readUpTo = read.at(-1)?.position ?? "";
  const rows = shown.map((it): Row => {
    const now = live.get(it.path);
    live.delete(it.path);
    if (now) return { ...now, position: it.position };
    return isWhole || it.position < readUpTo ? { ...it, isGone: true } : it;
  });
  const end = rows.findLast((it) => !it.isGone)?.position ?? "";
  const come = [...live.values()];
  return { rows: [...rows, ...come.filter((it) => it.position > end)], held: come.filter((it) => it.position <= end) };
}
