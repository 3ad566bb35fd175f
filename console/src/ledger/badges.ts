import type { Schemas } from "@counterfoil/client";
import { WORDS } from "../cards/Outcome";

export type Badge = { tone: string; badge: string };

/** An effect's status, for those who are not engineers. */
export const BADGES: Record<Schemas["EffectStatus"], Badge> = {
  committed: WORDS.done,
  failed: WORDS.failed,
  unknown: WORDS.unknown,
  accepted: WORDS.accepted,
  started: WORDS.sending,
  proposed: { tone: "warn", badge: "Not sent yet" },
  abandoned: { tone: "plain", badge: "Never sent" },
  undone: WORDS.undone,
};
