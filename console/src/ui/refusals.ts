// The server's messages are for programmers: they name ids, and cures in Python or on the command line.
import { Refused } from "@counterfoil/client";

/** Whether the server turned the request down. After any other error it may have been carried out. */
export const isRefusal = (error: unknown) => error instanceof Refused && error.status >= 400 && error.status < 500;

/** Whether asking again would be no use. */
export const isDenial = (error: unknown) => error instanceof Refused && [403, 404].includes(error.status);

const TELL = "Tell whoever looks after this console.";
const TELL_DEVELOPER = "Tell whoever looks after this agent.";

const BY_CODE = new Map(
  Object.entries({
    thread_busy: "This conversation is still at work, or waits for something. Let it finish, or stop it.",
    thread_moved: "This conversation has moved on since you looked. Read what is new, and try again.",
    stale_attempt: "It has been tried again since you looked. Find out what became of the new attempt.",
    approval_void: "It has been withdrawn: what it asks for has changed, or its run has ended.",
    question_void: "It is no longer being asked.",
    which_effect: "Choose which of those that were sent it is the same as.",
    not_unknown: "Its outcome is known by now.",
    not_failed: "It is no longer a failed run, so there is nothing to retry.",
    not_stuck: "It is no longer stuck.",
    ended: "It has already ended.",
    request_mismatch: "Something else was already sent in its place. Reload the page, and look before you send it.",
    queue_full: "Too much is waiting to begin. Try again in a little while.",
    graph_changed: `The agent has been changed, and cannot carry on from here. ${TELL_DEVELOPER}`,
    migration_failed: `The agent has been changed, and could not take this conversation over. ${TELL_DEVELOPER}`,
    factory_failed: `The agent could not be started. ${TELL_DEVELOPER}`,
    no_graph: `This server does not have that agent. ${TELL}`,
    no_policy: `This server has no policy to run it under. ${TELL}`,
    bad_policy: `This server's policy cannot be read. ${TELL}`,
    no_route: `That is turned off on this server. ${TELL}`,
    foreign_origin: `The server does not accept requests from this address. ${TELL}`,
    foreign_host: `The server does not accept requests at this address. ${TELL}`,
    database_went_back: `Nothing can be done until the database's restore is finished. ${TELL}`,
  }),
);

const ID = "[0-9a-f]{32}";
/** For the messages that have facts worth keeping, such as who was first. */
const REWORDED: [RegExp, string][] = [
  [/ (Check the (id|name|hash)(, the tenant)? and the database)\./, " Check the link."],
  [/ (List the pending approvals again|Read the run again[^.]*)\./, ""],
  [new RegExp(`^(Approval|Effect|Question|Run) ${ID}`), "It"],
  [new RegExp(` (approval|effect|question|run) ${ID}`, "g"), " this $1"],
  [new RegExp(` ${ID}`, "g"), " it"],
  [new RegExp(` '${ID}'`, "g"), " at this address"],
  [/^Thread '.*' belongs to another user\..*/, "This is for the person whose conversation it is, or an operator."],
  [/^Thread '[^']*'/, "This conversation"],
  [/^The project's auth does not allow \S+ for this user\./, "You are not allowed to do that."],
];

/** Takes a refusal, or a problem that a reply holds. Any other error keeps its message. */
export function inPlainWords({ code, message }: { code?: unknown; message: string }): string {
  if (typeof code !== "string") return message;
  if (code === "bad_answer") return whyNotTaken(message);
  return BY_CODE.get(code) ?? REWORDED.reduce((text, it) => text.replace(...it), message);
}

/** What Python says when a graph uses an answer of the wrong type. */
const WRONG_TYPES: [RegExp, string][] = [
  [/^ValueError: invalid literal for int\(\)/, "It needs a whole number."],
  [/^ValueError: could not convert string to float/, "It needs a number."],
  [/^AttributeError: .* no attribute '(lower|upper|strip|casefold|split|startswith)'/, "It needs words."],
  [
    /^\w+: (string indices must|.* is not subscriptable|.* no attribute '(get|items)')/,
    "It needs named values, as JSON.",
  ],
];

/** Puts a refusal of an answer, by its schema or by an exception of the graph's, in a person's words. */
export function whyNotTaken(refusal: string) {
  const why = refusal.replace(
    /^That does not answer question \w+: (the graph raised )?|\. The question is still pending\.$/g,
    "",
  );
  const own = why
    .replace(/^KeyError: (.*)/, "It needs a value for $1.")
    .replace(/^\w*(Error|Exception)(: |$)(\d+ validation errors? for .*\n)?/, "")
    .replace(/ \[type=\w+, input_value=.*|\n\s+For further information visit .*|Value error, | \(at \$\)$/g, "")
    .replace(/\n +/g, ": ")
    .replace(/\(at \$\.(.*)\)$/, "(in $1)");
  return `That answer was not taken. ${WRONG_TYPES.find(([it]) => it.test(why))?.[1] ?? own.trim()}`.trim();
}
