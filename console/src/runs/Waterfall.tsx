import type { Schemas } from "@counterfoil/client";
import { useState } from "react";
import { byId, useRead } from "../session";
import { Copyable, Facts, duration } from "../ui/parts";
import { Loaded } from "../ui/states";
import { Text, Value } from "../ui/text";

type Span = Schemas["Span"];

const ROWS = 300;
const WAITS = ["approval", "question", "doubt", "timer", "signal", "accepted"];

/** To the microsecond, which `Date` drops. */
const timeOf = (text: string) => Date.parse(text) + Number(`0.${/\.\d{3}(\d+)/.exec(text)?.[1] ?? 0}`);

/** From a time to its place. A day's wait would leave no room for the work, so the time between legs is shortened. */
function scaleFor(spans: Span[], endOf: (span: Span) => number) {
  const legs = spans.filter((it) => it.kind === "leg" && it.run_id === spans[0].run_id);
  const worked = legs.reduce((sum, it) => sum + endOf(it) - timeOf(it.start), 0);
  const last = spans.reduce((most, it) => Math.max(most, endOf(it)), 0);
  const marks = [timeOf(spans[0].start), ...legs.flatMap((it) => [timeOf(it.start), endOf(it)]), last];
  const lengths = marks.slice(1).map((mark, at) => Math.max(mark - marks[at], 0));
  const widths = lengths.map((it, at) => (at % 2 === 0 && worked ? Math.min(it, worked / 5) : it));
  const whole = widths.reduce((sum, it) => sum + it, 0) || 1;
  const share = (time: number, at: number) => Math.min(Math.max((time - marks[at]) / (lengths[at] || 1), 0), 1);
  return (time: number) => (100 * widths.reduce((sum, it, at) => sum + it * share(time, at), 0)) / whole;
}

export function Waterfall({ run }: { run: Schemas["Run"] }) {
  const query = useRead(["trace", run.id], (api) => api.GET("/v1/traces/{id}", byId(run.id)), {
    refetchInterval: run.status === "running" && 2000,
  });
  const [rows, setRows] = useState(ROWS);
  return (
    <Loaded query={query}>
      {({ trace_id, spans }) => {
        const endOf = (it: Span) => (it.end ? timeOf(it.end) : Math.max(query.dataUpdatedAt, timeOf(it.start)));
        const place = scaleFor(spans, endOf);
        const depths = new Map<string | null, number>();
        spans.forEach((it) => depths.set(it.span_id, (depths.get(it.parent_id) ?? -1) + 1));
        return (
          <>
            <div className="waterfall">
              {spans.slice(0, rows).map((it) => {
                const [left, right] = [timeOf(it.start), endOf(it)].map(place);
                const tone = it.error ? "error" : WAITS.includes(it.kind) ? "wait" : it.kind;
                return (
                  <details key={it.span_id}>
                    <summary>
                      <span className="name" style={{ paddingInlineStart: `${0.75 * depths.get(it.span_id)!}rem` }}>
                        <Text>{it.error ? `${it.name} (${it.error})` : it.name}</Text>
                      </span>
                      <span className="track">
                        <i
                          className={tone}
                          style={{ marginInlineStart: `${Math.min(left, 99)}%`, width: `${right - left}%` }}
                        />
                      </span>
                      <span className="quiet took">{it.end ? duration(endOf(it) - timeOf(it.start)) : "open"}</span>
                    </summary>
                    <Value of={{ span_id: it.span_id, ...it.attributes }} />
                  </details>
                );
              })}
            </div>
            {spans.length > rows && (
              <button className="more" onClick={() => setRows(rows + ROWS)}>
                Show more of {spans.length} spans
              </button>
            )}
            <p className="quiet">Long waits are drawn shorter than they were.</p>
            <Facts of={{ "Trace id": <Copyable>{trace_id}</Copyable> }} />
          </>
        );
      }}
    </Loaded>
  );
}
