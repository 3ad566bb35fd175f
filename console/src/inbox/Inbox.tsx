// A list beside one open item, so that new arrivals never move the button that someone is about to press.
import { useEffect, useRef } from "react";
import { Link } from "wouter";
import { go, useTitle } from "../address";
import { usePages } from "../session";
import { When } from "../ui/parts";
import { Empty, Failure, Loading, More } from "../ui/states";
import { Brief, Text } from "../ui/text";
import { ApprovalCard } from "../cards/ApprovalCard";
import { EffectCard } from "../cards/EffectCard";
import { QuestionCard } from "../cards/QuestionCard";

const CARDS = { approval: ApprovalCard, question: QuestionCard, effect: EffectCard, stuck: EffectCard };
const LABELS = { approval: "Approval", question: "Question", effect: "Unknown outcome", stuck: "Stuck undo" };

export function useInbox() {
  const approvals = usePages(["inbox", "approvals"], (api, cursor) =>
    api.GET("/v1/approvals", { params: { query: { status: "pending", cursor, limit: 30 } } }),
  );
  const questions = usePages(["inbox", "questions"], (api, cursor) =>
    api.GET("/v1/questions", { params: { query: { cursor } } }),
  );
  const effects = usePages(["inbox", "effects"], (api, cursor) =>
    api.GET("/v1/effects", { params: { query: { status: "unknown", cursor } } }),
  );
  const stuck = usePages(["inbox", "stuck"], (api, cursor) =>
    api.GET("/v1/waits", { params: { query: { kind: "stuck_undo", cursor } } }),
  );
  const lists = [approvals, questions, effects, stuck];
  const all = [
    ...(approvals.data ?? []).map((it) => ({
      ...it,
      kind: "approval" as const,
      title: it.effect,
      about: it.arguments,
    })),
    ...(questions.data ?? []).map((it) => ({ ...it, kind: "question" as const, title: it.node, about: it.value })),
    ...(effects.data ?? []).map((it) => ({ ...it, kind: "effect" as const, title: it.name, about: it.arguments })),
    ...(stuck.data ?? []).map((it) => ({
      ...it,
      kind: "stuck" as const,
      title: it.name ?? "",
      about: { thread: it.thread },
    })),
  ].sort((a, b) => Date.parse(b.created_at) - Date.parse(a.created_at));
  // A project's own auth may let an approver see nothing but their approvals.
  const failed = lists.find((it) => it.error && !("status" in it.error && it.error.status === 403));
  const entries = lists.some((it) => it.isPending) ? undefined : all;
  return { approvals, questions, effects, stuck, entries, failed, hasMore: lists.some((it) => it.hasNextPage) };
}

export function Inbox({ kind, id }: { kind?: string; id?: string }) {
  useTitle("Inbox");
  const { approvals, questions, effects, stuck, entries, failed } = useInbox();
  const Card = id && kind && Object.hasOwn(CARDS, kind) ? CARDS[kind as keyof typeof CARDS] : undefined;
  const first = entries?.[0];
  const detail = useRef<HTMLDivElement>(null);
  useEffect(() => {
    if (!Card && first && matchMedia("(min-width: 56rem)").matches)
      go(`/inbox/${first.kind}/${first.id}`, { replace: true });
  }, [Card, first]);
  return (
    <div className={Card ? "inbox is-open" : "inbox"}>
      <section className="queue" aria-labelledby="inbox">
        <h1 id="inbox">Inbox</h1>
        {failed && <Failure error={failed.error} retry={failed.refetch} />}
        {!entries && <Loading />}
        {entries?.length === 0 && !failed && (
          <Empty title="Nothing is waiting for you">
            Approvals, questions, unknown outcomes and stuck undos appear here.
          </Empty>
        )}
        <ul>
          {entries?.map((it) => (
            <li key={`${it.kind}/${it.id}`}>
              <Link
                to={`/inbox/${it.kind}/${it.id}`}
                aria-current={it.id === id}
                onClick={() => setTimeout(() => detail.current?.focus({ preventScroll: true }))}
              >
                <span className="line">
                  <span className={`kind ${it.kind}`}>
                    {it.kind === "approval" && it.doubtful ? "Doubtful call" : LABELS[it.kind]}
                  </span>
                  <When at={it.created_at} />
                </span>
                <strong>
                  <Text>{it.title}</Text>
                </strong>
                {"summary" in it && it.summary && (
                  <span className="brief">
                    <Text>{it.summary}</Text>
                  </span>
                )}
                <Brief of={it.about} />
              </Link>
            </li>
          ))}
        </ul>
        <More of={approvals} label="Older approvals" />
        <More of={questions} label="Older questions" />
        <More of={effects} label="Older unknown outcomes" />
        <More of={stuck} label="Older stuck undos" />
      </section>
      {Card && (
        <div className="detail" ref={detail} tabIndex={-1}>
          <Link to="/inbox" className="back">
            ← Inbox
          </Link>
          <Card key={id} id={id!} />
        </div>
      )}
    </div>
  );
}
