import { useRef } from "react";
import { Link } from "wouter";
import { withQuery } from "../address";
import { byId, useMove, useRead } from "../session";
import "../styles/question.css";
import { RunLink, When } from "../ui/parts";
import { inPlainWords, whyNotTaken } from "../ui/refusals";
import { Failure, Loaded } from "../ui/states";
import { Exact, Text, Value, isRecord, isSame } from "../ui/text";
import { Cheque, useShown, type CardProps } from "./Cheque";
import { AnswerForm } from "./question/AnswerForm";
import { Answer, Closed } from "./question/Closed";
import { asksAgain, leadOf, repairIn, restOf, type Question } from "./question/reading";
import { ReviewForm, Reviewed } from "./question/ReviewForm";
import { reviewOf } from "./question/reviews";

export function QuestionCard({ id, ...props }: CardProps) {
  // Until its run has stopped, the graph may still refuse the answer, or ask again.
  const query = useRead(["question", id], (api) => api.GET("/v1/questions/{id}", byId(id)), {
    isMoving: (it) => it.status !== "pending" && it.is_run_moving && !it.later,
  });
  return <Loaded query={query}>{(it) => <Card key={id} of={it} {...props} />}</Loaded>;
}

function Card({ of, isInline, onHold, onDecided }: Omit<CardProps, "id"> & { of: Question }) {
  const answer = useMove((api, value: unknown) =>
    api.POST("/v1/questions/{id}/answer", { ...byId(of.id), body: { value } }),
  );
  const isSending = useRef(false);

  function give(value: unknown) {
    if (isSending.current) return;
    isSending.current = true;
    onHold?.(true);
    answer.mutate(value, {
      onSuccess: () => (onHold?.(false), onDecided?.()),
      onSettled: () => (isSending.current = false),
    });
  }

  const review = of.is_breakpoint ? undefined : reviewOf(of);
  const isOpen = of.status === "pending";
  const lead = of.is_breakpoint ? `It has paused at ${of.node || "a step"}. May it carry on?` : leadOf(of.value);
  const answering = { of, give, isBusy: answer.isPending };
  // A reply that was lost, or another tab's press, is no failure if the answer on record is hers.
  const error = !isOpen && isSame(of.answer, answer.variables) ? null : answer.error;
  const failure = error
    ? `${isOpen ? "" : "Your answer was not recorded. "}${inPlainWords(error)}`
    : isOpen && of.refusal && !answer.isPending && whyNotTaken(of.refusal);
  const alert = useShown<HTMLDivElement>(failure);
  return (
    <Cheque
      label={`Question: ${lead.slice(0, 200)}`}
      stub={{
        Asked: <When at={of.created_at} />,
        Step: of.node && !review && <Exact>{of.node}</Exact>,
        Conversation: !isInline && (
          <Link to={withQuery("/playground", { thread: of.thread })}>
            <Text>{of.thread}</Text>
          </Link>
        ),
        Run: !isInline && <RunLink id={of.run_id} />,
      }}
    >
      <header>
        <p className="label">Question</p>
        <h2 className={lead.length > 160 ? "asking long" : "asking"}>
          <Text>{lead}</Text>
        </h2>
      </header>
      {review
        ? !isOpen && <Reviewed review={review} answer={of.answer} />
        : !of.is_breakpoint && <Particulars of={of} />}
      <div ref={alert}>
        <Failure error={failure ? new Error(failure) : null} />
      </div>
      <div role="status" className="stack">
        {!isOpen && <Closed of={of} isAnswerShown={!!review?.read(of.answer).length} />}
      </div>
      {isOpen && (review ? <ReviewForm review={review} {...answering} /> : <AnswerForm {...answering} />)}
    </Cheque>
  );
}

function Particulars({ of }: { of: Question }) {
  const [repair, rest] = [repairIn(of.value), restOf(of.value)];
  const { earlier } = of;
  return (
    <>
      {repair ? (
        <ul className="notice warn" aria-label="What is wrong">
          {repair.errors.filter(isRecord).map((it, at) => (
            <li key={at}>
              <Text>{[it.path, it.message].filter(Boolean).join(": ")}</Text>
            </li>
          ))}
        </ul>
      ) : (
        rest !== undefined && (
          <section className="arguments" aria-label="The rest of the question">
            <Value of={rest} />
          </section>
        )
      )}
      {of.status === "pending" && earlier?.answered_by && !repair && (
        <div className={asksAgain(of) ? "notice warn stack" : "notice stack"}>
          <Text>
            {asksAgain(of)
              ? `It asks again, after this answer from ${earlier.answered_by}:`
              : `It last asked “${leadOf(earlier.value)}”, and ${earlier.answered_by} answered:`}
          </Text>
          <Answer of={earlier.answer} />
        </div>
      )}
    </>
  );
}
