import type { Schemas } from "@counterfoil/client";
import { Graph, layout } from "@dagrejs/dagre";
import { byId, useRead } from "../session";
import { Loaded } from "../ui/states";
import { Text } from "../ui/text";

const [START, END] = ["__start__", "__end__"];
const labelOf = (node: string) => ({ [START]: "start", [END]: "end" })[node] ?? node;

/** The root graph's nodes that ran, in groups that ran side by side. */
function pathOf(run: Schemas["Run"], events: Schemas["Event"][]) {
  const steps = new Map<unknown, string[]>();
  for (const { kind, data } of events)
    if (kind === "step" && !String(data.node).includes("/"))
      steps.set(data.step, [...(steps.get(data.step) ?? []), String(data.node)]);
  const waiting = run.status === "waiting" ? run.waits.filter((it) => it.kind !== "stuck_undo") : [];
  const here = waiting.map((it) => it.node.split("/")[0]);
  const isFork = events.some((it) => it.kind === "run.forked");
  const groups = [isFork ? [] : [START], ...steps.values(), run.status === "succeeded" ? [END] : here];
  return { groups: groups.filter((it) => it.length), here };
}

export function Drawing({ run, events }: { run: Schemas["Run"]; events: Schemas["Event"][] }) {
  const query = useRead(["drawing", run.id], (api) => api.GET("/v1/runs/{id}/graph", byId(run.id)));
  const { groups, here } = pathOf(run, events);
  const words = groups.map((group) => group.map(labelOf).join(" + ")).join(" → ");
  return (
    <Loaded query={query}>
      {({ nodes, edges }) => {
        const graph = new Graph().setGraph({ ranksep: 56, nodesep: 40, marginx: 12, marginy: 12 });
        nodes.forEach((it) => graph.setNode(it, { width: 8.5 * labelOf(it).length + 64, height: 40 }));
        edges.forEach((it) => graph.setEdge(it.source, it.target, {}));
        layout(graph);
        const { width, height } = graph.graph();
        return (
          <>
            <svg className="drawing" viewBox={`0 0 ${width} ${height}`} width={width} role="img" aria-label="The graph">
              {["idle", "taken"].map((name) => (
                <marker
                  key={name}
                  id={name}
                  viewBox="0 0 8 8"
                  refX="8"
                  refY="4"
                  orient="auto"
                  markerWidth="9"
                  markerHeight="9"
                  markerUnits="userSpaceOnUse"
                >
                  <path d="M0 0L8 4L0 8z" />
                </marker>
              ))}
              {edges.map(({ source, target, is_conditional }, at) => {
                const isTaken = groups.some((it, step) => it.includes(source) && groups[step + 1]?.includes(target));
                const state = isTaken ? "taken" : "idle";
                return (
                  <path
                    key={at}
                    className={`edge ${state}`}
                    d={curve(graph.edge(source, target).points)}
                    strokeDasharray={is_conditional && !isTaken ? "4 4" : undefined}
                    markerEnd={`url(#${state})`}
                  />
                );
              })}
              {nodes.map((name) => {
                const { x, y, width, height } = graph.node(name);
                const times = groups.flat().filter((it) => it === name).length;
                return (
                  <g key={name} className={here.includes(name) ? "here" : times ? "taken" : "idle"}>
                    <rect
                      x={x - width / 2}
                      y={y - height / 2}
                      {...{ width, height }}
                      rx={name.startsWith("__") ? 20 : 8}
                    />
                    <text {...{ x, y }}>{labelOf(name) + (times > 1 ? ` ×${times}` : "")}</text>
                  </g>
                );
              })}
            </svg>
            <p className="quiet">
              <Text>{`Path taken: ${words}`}</Text>
            </p>
          </>
        );
      }}
    </Loaded>
  );
}

function curve([first, ...rest]: { x: number; y: number }[]) {
  const bends = rest.slice(0, -1).map((at, index) => {
    const next = rest[index + 1];
    const to = index === rest.length - 2 ? next : { x: (at.x + next.x) / 2, y: (at.y + next.y) / 2 };
    return `Q${at.x} ${at.y} ${to.x} ${to.y}`;
  });
  return `M${first.x} ${first.y}${bends.join("") || `L${rest[0].x} ${rest[0].y}`}`;
}
