import type { Schemas } from "@counterfoil/client";
import { byId, useRead } from "../session";
import { duration } from "../ui/parts";
import { Loaded } from "../ui/states";

function shown(name: string, text: string) {
  if (name === "active_time") return duration(Number(text) * 1000).replace(/ 0 s$/, "");
  return (name === "cost" ? "$" : "") + Number(text).toLocaleString(undefined, { maximumFractionDigits: 6 });
}

export function Budget({ run: { id, status } }: { run: Schemas["Run"] }) {
  const query = useRead(["budget", id], (api) => api.GET("/v1/runs/{id}/budget", byId(id)), {
    refetchInterval: status === "running" && 1000, // Active time grows with no event to say so.
  });
  return (
    <section className="card stack">
      <h2>Spend against budget</h2>
      <Loaded query={query}>
        {(lines) => (
          <ul className="budget">
            {lines.map(({ name, used, own, limit }) => (
              <li key={name}>
                <span className="line">
                  <span className="name">{name.replace("_", " ")}</span>
                  <span>
                    {shown(name, used)}{" "}
                    <span className="quiet">{limit ? `of ${shown(name, limit)}` : "(no limit)"}</span>
                  </span>
                </span>
                {Number(own) !== Number(used) && (
                  <span className="quiet shared">
                    {shown(name, own)} by this run, {shown(name, String(Number(used) - Number(own)))} by its relatives
                  </span>
                )}
                {limit && (
                  <progress
                    aria-label={name}
                    value={used}
                    max={limit}
                    className={Number(used) >= 0.8 * Number(limit) ? "is-near" : undefined}
                  />
                )}
              </li>
            ))}
          </ul>
        )}
      </Loaded>
      {query.data?.some((it) => Number(it.own) !== Number(it.used)) && (
        <p className="quiet remark">A run and its forks share one budget.</p>
      )}
    </section>
  );
}
