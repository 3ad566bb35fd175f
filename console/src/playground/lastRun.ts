import type { Schemas } from "@counterfoil/client";
import { useState } from "react";
import { byId, useRead } from "../session";

export type Run = Schemas["Run"];

export const STANDINGS: Record<Run["status"], string> = {
  queued: "Working",
  running: "Working",
  waiting: "Waiting",
  succeeded: "Finished",
  failed: "Failed",
  cancelled: "Stopped",
};

/** Reads a thread's last run. The one before stays on show while a new one is being read. */
export function useLastRun(thread: string | undefined) {
  const found = useRead(
    ["conversation", thread],
    (api) => api.GET("/v1/conversations", { params: { query: { thread } } }),
    {
      enabled: !!thread,
    },
  );
  const { last_run: id, graph } = found.data?.items[0] ?? {};
  const read = useRead(["run", id], (api) => api.GET("/v1/runs/{id}", byId(id!)), { enabled: !!id });
  const [kept, keep] = useState<Run>();
  if (read.data && read.data !== kept) keep(read.data);
  const { error, refetch } = found.error ? found : read;
  const run = read.data ?? (kept?.thread === thread ? kept : undefined);
  return { run, graph, hasNone: !!found.data && !id, error, refetch };
}
