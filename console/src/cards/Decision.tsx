import type { Schemas } from "@counterfoil/client";
import { useState } from "react";
import { byId, useMove, useSession } from "../session";
import { useDraft, useDraftReader } from "../ui/drafts";
import { submitting } from "../ui/parts";
import { Loaded } from "../ui/states";
import { Exact, Text } from "../ui/text";
import { isItself, type Sent } from "./AlreadySent";
import type { CardProps } from "./Cheque";
import { EditFields, changesIn, type Values } from "./Edit";
import { Refusal, codeOf } from "./Refusal";
import { missingRoles } from "./useApproval";

type Approval = Schemas["Approval"];
type Verb = "approve" | "edit" | "reject" | "same";

interface Props extends Pick<CardProps, "onHold" | "onDecided"> {
  of: Approval;
  shown?: Sent;
  background: { data: Schemas["Background"] | undefined; error: Error | null; refetch: () => unknown };
}

/** What she has typed on an approval's card. */
export type Draft = { reason: string; values?: Values };
export const draftName = ({ id }: { id: string }) => `approval ${id}`;

export const UNTOUCHED: Draft = { reason: "", values: undefined };

export function Decision({ of, shown, background, onHold, onDecided }: Props) {
  const { me } = useSession();
  // A change is to the values that were on show, and goes when they do.
  const [draft, write] = useDraft(draftName(of), UNTOUCHED);
  const values = of.status === "pending" ? draft.values : undefined;
  const changed = changesIn(of, values ?? {});
  const decide = useMove((api, form: FormData) => {
    const verb = form.get("verb") as Verb;
    const body = { reason: draft.reason.trim() || null, rest_of_node: form.has("rest_of_node") };
    if (verb === "same")
      return api.POST("/v1/approvals/{id}/same", { ...byId(of.id), body: { ...body, effect: shown!.id } });
    if (verb === "edit")
      return api.POST("/v1/approvals/{id}/approve", { ...byId(of.id), body: { ...body, arguments: changed } });
    return api.POST(`/v1/approvals/{id}/${verb}`, { ...byId(of.id), body });
  });
  // What is on show is older than a decision that has just been recorded, and must not invite another.
  const [decidedOn, setDecidedOn] = useState<Approval>();
  const isBusy = decide.isPending || decidedOn === of;
  function send(form: FormData) {
    onHold?.(true);
    decide.mutate(form, { onSuccess: () => (setDecidedOn(of), write(UNTOUCHED), onHold?.(false), onDecided?.()) });
  }
  function toggleEdit() {
    decide.reset();
    write({ values: values ? undefined : of.arguments });
  }

  const editRefusal = values && codeOf(decide.error) === "edit_refused" ? decide.error : null;
  const refusal = !editRefusal && <Refusal error={decide.error} words={whyRefused(of, me.id)} />;
  const missing = missingRoles(me, of);
  if (of.status !== "pending")
    return (
      <>
        {refusal}
        {!isBusy && <Unsent of={of} />}
      </>
    );
  if (me.read_only) return <p className="notice">As an auditor you can read this, and cannot decide it.</p>;
  if (missing.length)
    return (
      <>
        {refusal}
        <p className="notice">
          Someone with the role <Text>{missing.join(" and ")}</Text>
          {of.doubtful && of.roles.length > 0 && ", or an operator,"} has to decide this.
        </p>
      </>
    );

  const hasSigned = of.approved_by.includes(me.id);
  const isOwn = of.requester === me.id && !of.self_approval;
  const submit = (verb: Verb) => ({ name: "verb", value: verb, disabled: isBusy });
  return (
    <form className="stack" onSubmit={submitting(send)}>
      {hasSigned && <p className="quiet">You have approved this. It waits for someone else.</p>}
      {isOwn && <p className="notice">You asked for this, so someone else has to approve it.</p>}
      {values && (
        <Loaded query={background}>
          {({ schemas }) => (
            <EditFields
              {...{ of, values, schemas }}
              refusal={editRefusal}
              onChange={(name, value) => (
                editRefusal && decide.reset(),
                write({ values: { ...values, [name]: value } })
              )}
            />
          )}
        </Loaded>
      )}
      <label>
        Reason (optional)
        {/* Not an input, in which Enter would press the first button. */}
        <textarea
          rows={1}
          maxLength={2000}
          value={draft.reason}
          onChange={(it) => write({ reason: it.target.value })}
        />
      </label>
      {of.doubtful && <DoubtfulTerms of={of} shown={shown} />}
      {refusal}
      <div className="buttons decision">
        {values ? (
          <button
            {...submit("edit")}
            data-action="approve"
            className="primary"
            disabled={isBusy || !Object.keys(changed).length}
          >
            Approve with this change
          </button>
        ) : (
          <button
            {...submit("approve")}
            // The key that works through ordinary requests must not send one that may be a repeat.
            data-action={of.doubtful ? undefined : "approve"}
            className={of.doubtful ? undefined : "primary"}
            disabled={isBusy || hasSigned || isOwn}
          >
            {of.doubtful ? "It is new: send it" : "Approve"}
          </button>
        )}
        {of.editable.length > 0 && !isOwn && (
          <button type="button" data-action="edit" disabled={isBusy} onClick={toggleEdit}>
            {values ? "Discard the change" : "Change it"}
          </button>
        )}
        {of.doubtful && shown && (
          <button {...submit("same")}>{isItself(of, shown) ? "It was already done" : "It is the same"}</button>
        )}
        <button {...submit("reject")} data-action="reject" className="danger" formNoValidate>
          Reject
        </button>
      </div>
    </form>
  );
}

/** Shows what she was typing when the request closed without her, here or on the one that this replaces. */
function Unsent({ of }: { of: Approval }) {
  const { me } = useSession();
  const readDraft = useDraftReader<Draft>();
  const draft = readDraft(draftName(of)) ?? (of.replaces ? readDraft(draftName({ id: of.replaces })) : undefined);
  const reason = draft?.reason.trim();
  if (!(reason || draft?.values) || of.decisions.some((it) => it.by === me.id)) return;
  return (
    <p className="notice warn">
      <Text>{`This was closed before you had finished, and what you typed was not used${reason ? `: “${reason}”` : "."}`}</Text>
    </p>
  );
}

const DoubtfulTerms = ({ of, shown }: Pick<Props, "of" | "shown">) => (
  <>
    <label className="check">
      <input type="checkbox" name="rest_of_node" />
      <span>
        Give the same answer for the others like it in this step (<Exact>{of.node}</Exact>)
      </span>
    </label>
    {shown && (
      <p className="quiet">
        {isItself(of, shown)
          ? "If it was already done, nothing is sent, and an operator is asked for its result."
          : "If it is the same, nothing is sent, and it gets the outcome of the one that it is compared with."}
      </p>
    )}
  </>
);

function whyRefused({ decided_by }: Approval, me: string) {
  const inAnotherTab = "You had already decided this, perhaps in another tab.";
  return {
    already_decided: decided_by === me ? inAnotherTab : `${decided_by ?? "Someone"} had already decided this.`,
    already_approved: inAnotherTab,
    approval_void: "The request had changed or ended by then.",
    expired: "Its time had run out.",
  };
}
