import type { Schemas } from "@counterfoil/client";
import { useFilters } from "../address";
import { byId, useRead } from "../session";
import { Loaded } from "../ui/states";
import { Text } from "../ui/text";
import { headingOf, labelOf, pathOf, pictureOf, type Box, type Picture } from "./layout";
import { useSteps } from "./reading";
import { NotWhole } from "./Steps";

export function Drawing({ run }: { run: Schemas["Run"] }) {
  const drawing = useRead(["drawing", run.id], (api) => api.GET("/v1/runs/{id}/graph", byId(run.id)), {
    staleTime: "static",
  });
  const steps = useSteps(run.id);
  return (
    <Loaded query={drawing}>{(it) => <Loaded query={steps}>{(call) => <Whole of={it} call={call} />}</Loaded>}</Loaded>
  );
}

/** The subgraphs in which the run stopped are open at first. The address lists those that were opened or closed. */
function Whole({ of, call }: { of: Schemas["Drawing"]; call: Schemas["RunSteps"] }) {
  const [filters, change] = useFilters();
  const [open, closed] = [filters.open, filters.closed].map((it) => it?.split("|") ?? []);
  const picture = pictureOf([call], [], of, (key, hasStop) => open.includes(key) || (hasStop && !closed.includes(key)));
  function toggle({ key, isOpen }: Box) {
    const listed = (keys: string[], has?: boolean) => [...keys.filter((it) => it !== key), ...(has ? [key] : [])];
    change({ open: listed(open, !isOpen).join("|"), closed: listed(closed, isOpen).join("|") });
  }
  const { width, height } = picture;
  const words = pathOf(call).map((group) => group.map(labelOf).join(" + "));
  return (
    <>
      {!call.is_whole && <NotWhole />}
      <div className="canvas" tabIndex={0} role="group" aria-label="The graph">
        <svg className="drawing" viewBox={`0 0 ${width} ${height}`} width={width} style={{ minWidth: 0.7 * width }}>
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
          <Level of={picture} toggle={toggle} />
        </svg>
      </div>
      <p className="quiet">
        <Text>{`Path taken: ${words.join(" → ") || "none"}`}</Text>
      </p>
      {picture.isPartial && <p className="quiet">A subgraph that is made at run time shows only the nodes that ran.</p>}
    </>
  );
}

function Level({ of, toggle }: { of: Picture; toggle: (box: Box) => void }) {
  return (
    <>
      {of.edges.map(({ points, isTaken, isConditional }, at) => (
        <path
          key={at}
          className={`edge ${isTaken ? "taken" : "idle"}`}
          d={curve(points)}
          strokeDasharray={isConditional && !isTaken ? "4 4" : undefined}
          markerEnd={`url(#${isTaken ? "taken" : "idle"})`}
        />
      ))}
      {of.boxes.map((box) => {
        const { key, label, mark, status, isOpen, inner, x, y, width, height } = box;
        const asButton = isOpen !== undefined && {
          role: "button",
          tabIndex: 0,
          "aria-expanded": isOpen,
          "aria-label": `${label} ${mark}`.trim(),
          onClick: () => toggle(box),
          onKeyDown: (event: React.KeyboardEvent) =>
            [" ", "Enter"].includes(event.key) && (event.preventDefault(), toggle(box)),
        };
        const corner = /(^|:)__(start|end)__$/.test(key) ? 20 : 8;
        return (
          <g key={key} className={`node ${status}`} transform={`translate(${x - width / 2} ${y - height / 2})`}>
            <rect className={inner && "is-open"} {...{ width, height }} rx={corner} />
            <g className="title" {...asButton}>
              <rect width={width} height={headingOf(box)} rx={corner} />
              <text x={width / 2} y={20}>
                {isOpen === undefined ? label : `${isOpen ? "▾" : "▸"} ${label}`}
              </text>
              {mark && (
                <text className="mark" x={width / 2} y={40}>
                  {mark}
                </text>
              )}
            </g>
            {inner && (
              <g transform={`translate(${(width - inner.width) / 2} ${headingOf(box) - 2})`}>
                <Level of={inner} toggle={toggle} />
              </g>
            )}
          </g>
        );
      })}
    </>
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
