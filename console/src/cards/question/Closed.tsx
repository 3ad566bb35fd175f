import { Link } from "wouter";
import { wordsFor } from "../../ui/form/Input";
import { When } from "../../ui/parts";
import { Text, Value } from "../../ui/text";
import { asksAgain, leadOf, type Question } from "./reading";

type Cause = NonNullable<Question["closing"]>["cause"];

const CAUSES: Record<Exclude<Cause, "answered">, (by: string) => string> = {
  cancelled: (by) => `${by} cancelled its run.`,
  superseded: (by) => `${by} sent a new message in its place.`,
  forked: (by) => `${by} ran the conversation again from an earlier step.`,
  run_failed: () => "its run failed.",
  withdrawn: () => "the agent stopped asking it.",
};

/** A yes or a no is a word, and text is in quotes, so that “No” is never taken for No. */
export const Answer = ({ of }: { of: unknown }) =>
  typeof of === "boolean" ? <strong>{wordsFor(of)}</strong> : <Value of={of} />;

/** Who answered and what, or why nobody can. `isAnswerShown` is for a review, whose calls have their decisions. */
export function Closed({ of, isAnswerShown }: { of: Question; isAnswerShown: boolean }) {
  const { closing, later } = of;
  const cause = closing && closing.cause !== "answered" ? closing.cause : "withdrawn";
  const isAnswered = of.status === "answered";
  const by = of.answered_by ? ` by ${of.answered_by}` : "";
  const opening = of.answered_by ? `It was answered${by}, and then` : "It closed with no answer:";
  return (
    <>
      <div className="notice stack">
        <span>
          <Text>
            {isAnswered
              ? `${of.is_breakpoint ? "Carried on" : "Answered"}${by}.`
              : `${opening} ${CAUSES[cause](closing?.by ?? "someone")}`}
          </Text>{" "}
          {closing && (
            <span className="quiet">
              <When at={closing.at} />
            </span>
          )}
        </span>
        {(isAnswered || of.answered_by) && !isAnswerShown && !of.is_breakpoint && <Answer of={of.answer} />}
      </div>
      {later?.status === "pending" && (
        <p className="notice warn">
          {asksAgain({ ...later, earlier: of }) ? "It asks again: " : "Its next question: "}
          <Link to={`/inbox/question/${later.id}`}>
            <Text>{leadOf(later.value)}</Text>
          </Link>
        </p>
      )}
    </>
  );
}
