// What several parts of a run's page read.
import type { Schemas } from "@counterfoil/client";
import { byId, useRead } from "../session";

export type Task = Schemas["StepTask"];
export type Call = Schemas["GraphCall"];
export type Relative = Schemas["Relative"];

export const [START, END] = ["__start__", "__end__"];

export const useRun = (id: string) => useRead(["run", id], (api) => api.GET("/v1/runs/{id}", byId(id)));
export const useSteps = (id: string) => useRead(["steps", id], (api) => api.GET("/v1/runs/{id}/steps", byId(id)));
export const useFamily = (id: string) => useRead(["family", id], (api) => api.GET("/v1/runs/{id}/family", byId(id)));

/** What a task called directly: the tasks of its subgraphs, and its `@task`s. */
export const tasksIn = (task: Task) => [
  ...task.subgraphs.flatMap((call) => call.steps.flatMap((step) => step.tasks)),
  ...task.tasks,
];

/** Whether the run failed or waits in it. */
export const isStop = ({ status }: Task) => status === "failed" || status === "waiting";

const MARKS = { done: "", failed: "✕ failed", waiting: "◷ waits", running: "▸ running", unfinished: "– cut short" };

/** A task's status, as a sign and in words. One that only passed on a failure or a pause says so. */
export const markOf = (task: Task) =>
  MARKS[task.status] + (isStop(task) && tasksIn(task).some((it) => it.status === task.status) ? " inside" : "");
