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

/** Whether its status is its own, and not only passed on from something that it called. */
export const isOrigin = (task: Task) => !tasksIn(task).some((it) => it.status === task.status);

/** A task's status, as a sign and in words. */
export const markOf = (task: Task) => MARKS[task.status] + (isStop(task) && !isOrigin(task) ? " inside" : "");
