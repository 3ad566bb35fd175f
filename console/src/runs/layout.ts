// Works out the picture of a run: each graph's nodes and edges, what became of them, and where they go.
import type { Schemas } from "@counterfoil/client";
import { Graph, layout } from "@dagrejs/dagre";
import { END, START, isStop, markOf, type Call, type Task } from "./reading";

export interface Box {
  /** Its name, after those of the nodes around it. */
  key: string;
  label: string;
  status: Task["status"] | "idle";
  mark: string;
  isOpen?: boolean;
  inner?: Picture;
  x: number;
  y: number;
  width: number;
  height: number;
}

interface Edge {
  source: string;
  target: string;
  isConditional: boolean;
  isTaken: boolean;
}

export interface Picture {
  boxes: Box[];
  edges: (Edge & { points: { x: number; y: number }[] })[];
  width: number;
  height: number;
  /** Whether it has only what ran, because its graph is made at run time. */
  isPartial: boolean;
}

export const labelOf = (node: string) => ({ [START]: "start", [END]: "end" })[node] ?? node;
export const headingOf = ({ mark }: Pick<Box, "mark">) => (mark ? 56 : 40);

/** The nodes of one call, in groups that ran side by side. */
export function pathOf({ steps, is_finished }: Call) {
  const groups = steps.map((step) => [...new Set(step.tasks.map((it) => it.node))]);
  return is_finished ? [...groups, [END]] : groups;
}

function edgesOf(calls: Call[], drawing?: Schemas["Drawing"]) {
  const edges = new Map<string, Edge>();
  for (const { source, target, is_conditional } of drawing?.edges ?? [])
    edges.set(`${source}|${target}`, { source, target, isConditional: is_conditional, isTaken: false });
  const drawn = [...edges.values()];
  const paths = calls.map(pathOf);
  // An `@entrypoint` is its graph's one node, and has no step for its input.
  if (drawing?.nodes.length === 3) paths.forEach((it) => it.length && it[0][0] !== START && it.unshift([START]));
  for (const path of paths)
    path.slice(1).forEach((group, at) => {
      for (const target of group) {
        // A join waits for nodes of earlier steps too.
        const from = (it: Edge) => (it.isConditional ? [path[at]] : path.slice(0, at + 1));
        const taken = drawn.filter((it) => it.target === target && from(it).some((ran) => ran.includes(it.source)));
        taken.forEach((it) => (it.isTaken = true));
        if (!taken.length)
          for (const source of path[at])
            edges.set(`${source}|${target}`, { source, target, isConditional: true, isTaken: true });
      }
    });
  return [...edges.values()];
}

const WORST_FIRST = ["failed", "waiting", "running", "unfinished", "done"] as const;

/** All the calls that one node made are drawn as one graph. `isOpen` is told whether the run stopped in a node. */
export function pictureOf(
  calls: Call[],
  called: Task[],
  drawing: Schemas["Drawing"] | undefined,
  isOpen: (key: string, hasStop: boolean) => boolean,
  above = "",
): Picture {
  const own = calls.flatMap((call) => call.steps.flatMap((step) => step.tasks));
  // A node can call other graphs than the one that was found in its code.
  if (above && own.some(({ node }) => !node.startsWith("__") && !drawing?.nodes.includes(node))) drawing = undefined;
  const ran = Map.groupBy([...own, ...called], (it) => it.node);
  const edges = edgesOf(calls, drawing);
  const graph = new Graph().setGraph({ ranksep: above ? 36 : 48, nodesep: 32, marginx: 14, marginy: 12 });
  const names = [...new Set([...(drawing?.nodes ?? []), ...ran.keys(), ...edges.map((it) => it.target)])];
  const boxes = names.map((name) => {
    const [key, tasks] = [above ? `${above}:${name}` : name, ran.get(name) ?? []];
    const status = WORST_FIRST.find((it) => tasks.some((task) => task.status === it));
    const alike = tasks.filter((it) => it.status === status);
    const share = alike.length < tasks.length ? ` (${alike.length} of ${tasks.length})` : "";
    const mark = status && status !== "done" ? markOf(alike[0]) + share : "";
    const [subgraphs, inside] = [tasks.flatMap((it) => it.subgraphs), tasks.flatMap((it) => it.tasks)];
    const known = drawing && Object.hasOwn(drawing.subgraphs, name) ? drawing.subgraphs[name] : undefined;
    const opens = known || subgraphs.length || inside.length ? isOpen(key, tasks.some(isStop)) : undefined;
    const inner = opens ? pictureOf(subgraphs, inside, known, isOpen, key) : undefined;
    const label = labelOf(name) + (tasks.length > 1 && name !== START ? ` ×${tasks.length}` : "");
    const isReached = edges.some((it) => it.isTaken && [it.source, it.target].includes(name));
    const size = {
      width: Math.max(8.5 * label.length + 56, 7.3 * mark.length + 28, inner?.width ?? 0),
      height: headingOf({ mark }) + (inner?.height ?? 0),
    };
    graph.setNode(name, size);
    return { key, label, status: status ?? (isReached ? "done" : "idle"), mark, isOpen: opens, inner } as const;
  });
  edges.forEach((it) => graph.setEdge(it.source, it.target, {}));
  layout(graph);
  const placed = boxes.map((box, at): Box => ({ ...graph.node(names[at]), ...box }));
  return {
    boxes: placed,
    edges: edges.map((it) => ({ ...it, points: graph.edge(it.source, it.target).points })),
    width: graph.graph().width!,
    height: graph.graph().height!,
    isPartial: (!drawing && calls.length > 0) || placed.some((it) => it.inner?.isPartial),
  };
}
