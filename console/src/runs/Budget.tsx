import { byId, useRead } from "../session";
import { duration } from "../ui/parts";
import { Loaded } from "../ui/states";

function shown(name: string, text: string) {
  if (name === "active_time") return duration(Number(text) * 1000).replace(/ 0 s$/, "");
  return (name === "cost" ? "$" : "") + Number(text).toLocaleString(undefined, { maximumFractionDigits: 6 });
}

export function Budget({ id, isRunning }: { id: string; isRunning: boolean }) {
  const query = useRead(["budget", id], (api) => api.GET("/v1/runs/{id}/budget", byId(id)), {
    refetchInterval: isRunning && 1000, // Active time grows with no event to say so.
  });
  return (
    <section className="card stack">
      <h2>Spend against budget</h2>
      <Loaded query={query}>
        {(lines) => (
          <ul className="budget">
            {lines.map(({ name, used, limit }) => (
              <li key={name}>
                <span className="line">
                  <span className="name">{name.replace("_", " ")}</span>
                  <span>
                    {shown(name, used)}{" "}
                    <span className="quiet">{limit ? `of ${shown(name, limit)}` : "(no limit)"}</span>
                  </span>
                </span>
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
    </section>
  );
}
