// What is typed in the composer, and sending it so that it is neither lost nor sent twice.
import type { Schemas } from "@counterfoil/client";
import { useMutation } from "@tanstack/react-query";
import { useEffect, useRef } from "react";
import { useRefresh, useSession } from "../session";
import { useDraft } from "../ui/drafts";
import { isRefusal } from "../ui/refusals";
import { isSame } from "../ui/text";
import type { Run } from "./lastRun";

export interface Typed {
  text: string;
  fields?: unknown;
  json?: unknown;
  isJson?: boolean;
}

type Content = Pick<Schemas["Start"], "input" | "context">;

interface Draft extends Typed {
  /** A request whose reply has not come. The same content goes under the same id, after a reload too. */
  unconfirmed?: { id: string; content: Content };
  /** What was last sent here, to start from again. */
  sent?: Typed;
}

const EMPTY = { text: "", fields: undefined, json: undefined, unconfirmed: undefined };
const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export function useSending(
  graph: string,
  thread: string | undefined,
  run: Run | undefined,
  contentOf: (it: Typed) => Content,
) {
  const { api } = useSession();
  const refresh = useRefresh();
  const [draft, change] = useDraft<Draft>(thread ? `thread ${thread}` : `graph ${graph}`, EMPTY);
  const content = contentOf(draft);
  const isSending = useRef(false);

  function confirm(made: Run) {
    const { text, fields, json, isJson } = draft;
    change(EMPTY);
    change({ sent: { text, fields, json, isJson }, isJson }, `thread ${made.thread}`);
  }

  const mutation = useMutation({
    async mutationFn(terms: { last_run?: string; supersede?: boolean }) {
      const id = draft.unconfirmed && isSame(draft.unconfirmed.content, content) ? draft.unconfirmed.id : newId();
      change({ unconfirmed: { id, content } });
      try {
        const body = { graph, thread, ...content, ...terms, follow: true } as Schemas["Start"];
        const made = await api.data(api.POST("/v1/runs", { body, params: { header: { "idempotency-key": id } } }));
        return (confirm(made), made);
      } catch (error) {
        // Only a first try's refusal shows that nothing was started.
        if (isRefusal(error) && id !== draft.unconfirmed?.id) change({ unconfirmed: undefined });
        throw error;
      } finally {
        isSending.current = false;
        refresh();
      }
    },
  });
  const { reset } = mutation;
  useEffect(() => void (isSending.current || reset()), [graph, thread, reset]);

  // The reply was lost, but here is its run. Whatever she has typed since stays.
  useEffect(() => {
    if (!run || mutation.isPending || run.request_id !== draft.unconfirmed?.id) return;
    if (isSame(draft.unconfirmed.content, content)) confirm(run);
    else change({ unconfirmed: undefined });
  });

  const send: typeof mutation.mutate = (...given) => {
    if (!isSending.current) mutation.mutate(...given);
    isSending.current = true;
  };
  return { draft, change, send, isPending: mutation.isPending, error: mutation.error };
}
