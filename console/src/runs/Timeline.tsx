import type { Schemas } from "@counterfoil/client";
import { Link } from "wouter";
import { usePages } from "../session";
import { RunLink, When, toneOf } from "../ui/parts";
import { Brief, Exact, Text } from "../ui/text";

type Event = Schemas["Event"];

export const useEvents = (thread: string, run: string) =>
  usePages(["events", run], (api, cursor) =>
    api.GET("/v1/events", { params: { query: { thread, run, limit: 1000, cursor: Number(cursor ?? 0) } } }),
  );

const WORDS: Record<string, string> = {
  "run.recovered": "Taken over from a process that had died",
  "reply.withdrawn": "An unfinished reply was withdrawn, to be written again",
  "approval.signed": "Approved by one of several",
  "approval.void": "Approval ended unused",
  "approval.same": "Found to be the same as one that was sent",
  "approval.edited": "Arguments changed",
  "effect.started": "Effect sent",
  "effect.unknown": "Outcome unknown",
  "effect.repeated": "Already done, so not sent again",
  "effect.reworded": "Already done in other words, so not sent again",
  "effect.conflict": "Already done with other arguments",
  "effect.not_applied": "Found not to have happened",
  "effect.accepted": "The service accepted",
  "effect.contradicted": "Outcome contradicted",
  "signal.awaited": "Waiting for the signal",
  "signal.received": "Got the signal",
  "signal.timeout_held": "Timeout held for an operator, after a restore",
};

function wordsFor({ kind, data }: Event) {
  if (kind === "approval.requested" && data.doubtful) return "Asked about a doubtful call";
  const words = WORDS[kind] ?? kind.replace(/[._]/g, " ");
  return words[0].toUpperCase() + words.slice(1);
}

/** By an event's topic: the page of its subject, and the field that has the subject's id. */
const PAGES: Record<string, [string, string] | undefined> = {
  approval: ["/inbox/approval", "approval"],
  question: ["/inbox/question", "question"],
  effect: ["/ledger", "effect"],
  undo: ["/ledger", "effect"],
};

function Subject({ of: { kind, data } }: { of: Event }) {
  const name = data.signal ?? data.name ?? data.contract ?? data.node;
  if (typeof name !== "string") return;
  const [topic] = kind.split(".");
  const [page, field] = PAGES[topic] ?? [];
  return field && data[field] ? (
    <Link to={`${page}/${data[field]}`}>
      <Exact>{name}</Exact>
    </Link>
  ) : (
    <Exact>{name}</Exact>
  );
}

export const Events = ({ of }: { of: Event[] }) => (
  <ol className="timeline">
    {of.map((event) => {
      const { kind, data } = event;
      const remark = data.reason ?? data.message ?? data.why;
      const tone = kind === "approval.requested" ? "warn" : toneOf(kind.split(".")[1]);
      return (
        <li key={event.seq} className={tone}>
          <When at={event.at} isBrief />
          <div>
            {wordsFor(event)} {kind === "run.failed" && !!data.node && "in "}
            <Subject of={event} />
            {kind === "run.forked" && typeof data.parent === "string" && (
              <>
                from <RunLink id={data.parent} />
              </>
            )}
            {Number(data.attempt) > 1 && kind.startsWith("effect.") && `, attempt ${data.attempt}`}
            {typeof data.until === "string" && (
              <>
                , until <When at={data.until} />
              </>
            )}
            {typeof data.by === "string" && (
              <>
                {" "}
                {kind === "signal.received" ? "from" : "by"} <Text>{data.by}</Text>
              </>
            )}
            {typeof remark === "string" && (
              <p className="quiet">
                <Text>{remark}</Text>
              </p>
            )}
            {Array.isArray(data.changed) && (
              <p className="quiet">
                Differs in: <Exact>{data.changed.join(", ")}</Exact>
              </p>
            )}
            {(data.value ?? data.errors) !== undefined && <Brief of={data.value ?? data.errors} />}
          </div>
        </li>
      );
    })}
  </ol>
);
