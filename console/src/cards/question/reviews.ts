// The questions that take one decision for each of their parts: those of LangChain's approval middleware, of Agent
// Inbox, and of an MCP server. Each format is read into a `Review` here, so that one form serves them all.
import { schemaLike, shapeOf, type Schema } from "../../ui/form/shape";
import { isRecord } from "../../ui/text";

type Values = Record<string, unknown>;

export interface Choice {
  /** The decision's name in its own format. */
  type: string;
  action: "approve" | "edit" | "respond" | "reject";
  label: string;
  /** The words on the button that sends it, if it has a field, and those for when it has been sent. */
  confirm?: string;
  past: string;
  field?: { label: string; schema: unknown; initial?: unknown; isOptional?: boolean };
  /** From the field's value to the decision, and back. */
  write: (value: unknown) => Values;
  read?: (decision: Values) => unknown;
}

export interface Part {
  name: string;
  text?: string;
  args?: unknown;
  choices: Choice[];
}

export interface Review {
  lead: string;
  parts: Part[];
  write: (decisions: Values[]) => unknown;
  read: (answer: unknown) => unknown[];
}

interface Asked {
  value: unknown;
  response_schema?: unknown;
  tool_schemas?: Values;
}

const TEXT = { type: "string" };
const APPROVE = { action: "approve", label: "Approve", past: "Approved" } as const;
const EDIT = {
  action: "edit",
  label: "Change it",
  confirm: "Approve with this change",
  past: "Approved with a change",
} as const;
const RESPOND = {
  action: "respond",
  label: "Reply instead",
  confirm: "Send the reply",
  past: "Replied instead",
} as const;
const REPLY = { label: "Your reply", schema: TEXT };

const at = (value: unknown, name: string) => (isRecord(value) ? value[name] : undefined);
const listed = (value: unknown): unknown[] => (Array.isArray(value) ? value : []);
const textIn = (value: unknown) => (typeof value === "string" && value.trim() ? value : undefined);
const newValues = (args: unknown, schema: unknown) => ({
  label: "New values",
  schema: schema ?? schemaLike(args),
  initial: args,
});

function leadFor(parts: Part[]) {
  return parts.length > 1
    ? `${parts.length} actions need your decision`
    : (parts[0].text ?? `May it use ${parts[0].name}?`);
}

export function reviewOf(asked: Asked): Review | undefined {
  const review = ofBatch(asked) ?? ofOneCall(asked) ?? ofAgentInbox(asked) ?? ofMcpServer(asked);
  if (!review?.parts.length || !review.parts.every((it) => it.choices.length)) return undefined;
  return { ...review, lead: leadFor(review.parts) };
}

type Read = Omit<Review, "lead"> | undefined;

function toolCall(request: unknown, allowed: unknown[], schema: unknown): Part {
  const [name, args, text] = [String(at(request, "name")), at(request, "args"), textIn(at(request, "description"))];
  const message = (type: string) => ({
    type,
    write: (it: unknown) => ({ type, message: it }),
    read: (it: Values) => it.message,
  });
  const choices: Choice[] = [
    { ...APPROVE, type: "approve", write: () => ({ type: "approve" }) },
    {
      ...EDIT,
      type: "edit",
      field: newValues(args, schema),
      write: (it) => ({ type: "edit", edited_action: { name, args: it } }),
      read: (it) => at(it.edited_action, "args"),
    },
    { ...RESPOND, ...message("respond"), field: REPLY },
    {
      ...message("reject"),
      ...{ action: "reject", label: "Reject", confirm: "Reject it", past: "Rejected" },
      field: { label: "Reason", schema: TEXT, isOptional: true },
    },
  ];
  // The stock description ends with the call as Python prints it, which the card shows better.
  const own = text?.split(`\n\nTool: ${name}\nArgs: `)[0].replace(/^Tool execution requires approval$/, "");
  return { name, args, text: textIn(own), choices: choices.filter((it) => allowed.includes(it.type)) };
}

function ofBatch({ value, tool_schemas }: Asked): Read {
  const [requests, configs] = [at(value, "action_requests"), at(value, "review_configs")];
  if (!Array.isArray(requests) || !Array.isArray(configs)) return undefined;
  const parts = requests.map((it, index) => {
    const schema = at(configs[index], "args_schema") ?? at(tool_schemas, String(at(it, "name")));
    return toolCall(it, listed(at(configs[index], "allowed_decisions")), schema);
  });
  return { parts, write: (decisions) => ({ decisions }), read: (answer) => listed(at(answer, "decisions")) };
}

/** The middleware's `per_call` mode, in which the response schema has a branch for each decision that is allowed. */
function ofOneCall({ value, response_schema: root }: Asked): Read {
  if (at(value, "type") !== "tool_approval") return undefined;
  const inside = (schema: unknown, name: string) => shapeOf(schema, root).properties?.[name];
  // A list's row has only the value, and needs only the lead.
  const branches = root ? ((root as Schema).oneOf ?? (root as Schema).anyOf ?? [root]) : undefined;
  const allowed = branches?.map((it) => shapeOf(inside(it, "type"), root).enum?.[0]) ?? ["approve", "reject"];
  const args = inside(inside(branches?.[allowed.indexOf("edit")], "edited_action"), "args");
  const parts = [toolCall(value, allowed, args && { ...args, $defs: at(root, "$defs") })];
  return { parts, write: ([only]) => only, read: (answer) => [answer] };
}

/** It is answered with a list, even where it was not asked in one. */
function ofAgentInbox({ value }: Asked): Read {
  const requests = Array.isArray(value) ? value : [value];
  if (!requests.every((it) => textIn(at(at(it, "action_request"), "action")) && isRecord(at(it, "config")))) return;
  const parts = requests.map(({ action_request: { action, args }, config, description }) => {
    const choices: (Choice | false)[] = [
      config.allow_accept && { ...APPROVE, type: "accept", write: () => ({ type: "accept", args: { action, args } }) },
      config.allow_edit && {
        ...EDIT,
        type: "edit",
        field: newValues(args, undefined),
        write: (it) => ({ type: "edit", args: { action, args: it } }),
        read: (it) => at(it.args, "args"),
      },
      config.allow_respond && {
        ...RESPOND,
        type: "response",
        field: REPLY,
        write: (it) => ({ type: "response", args: it }),
        read: (it) => it.args,
      },
      config.allow_ignore && {
        ...{ type: "ignore", action: "reject", label: "Skip it", past: "Skipped" },
        write: () => ({ type: "ignore", args: null }),
      },
    ];
    return { name: action, args, text: textIn(description), choices: choices.filter((it) => !!it) };
  });
  return { parts, write: (decisions) => decisions, read: listed };
}

function ofMcpServer({ value }: Asked): Read {
  if (at(value, "type") !== "mcp_elicitation") return undefined;
  const requests = listed(at(value, "requests"));
  const keys = requests.map((it) => String(at(it, "key")));
  const parts = requests.map((request) => {
    const [schema, url] = [at(request, "requested_schema"), at(request, "url")];
    const hasFields = Object.keys(at(schema, "properties") ?? {}).length > 0;
    const choices: Choice[] = [
      {
        ...{ type: "accept", action: "approve", past: "Accepted", confirm: "Send the answer" },
        label: hasFields ? "Answer it" : "Accept",
        field: hasFields ? { label: "Answer", schema } : undefined,
        write: (content) => ({ action: "accept", content: url ? null : (content ?? {}) }),
        read: (it) => (hasFields ? it.content : undefined),
      },
      { type: "decline", action: "reject", label: "Decline", past: "Declined", write: () => ({ action: "decline" }) },
    ];
    const name = String(at(value, "tool_name"));
    return { name, text: textIn(at(request, "message")), args: url ? { url } : undefined, choices };
  });
  return {
    parts,
    write: (decisions) => ({ responses: Object.fromEntries(keys.map((key, index) => [key, decisions[index]])) }),
    read: (answer) => keys.map((key) => at(at(answer, "responses"), key)),
  };
}

/** The choice that a stored decision stands for, which may have been sent by any client. */
export const choiceIn = (part: Part, decision: unknown) =>
  part.choices.find((it) => it.type === (at(decision, "type") ?? at(decision, "action")));
