// The search and the filters of a list. They are all in the address.
import { useFilters } from "../address";
import { Filters } from "../ui/parts";

/** Returns the start of a day, or of one that comes `later`, in this browser's time zone. */
function startOf(day: string | undefined, later = 0) {
  if (!day || !/^[12]\d{3}-\d\d-\d\d$/.test(day)) return;
  const start = new Date(`${day}T00:00`);
  return Number.isNaN(start.setDate(start.getDate() + later)) ? undefined : start.toISOString();
}

/** `statuses` has the words for each status that can be chosen. */
export function useFinding<Status extends string>(statuses: Partial<Record<Status, string>>) {
  const [filters] = useFilters();
  const period = { since: startOf(filters.from), until: startOf(filters.to, 1) };
  const status = (Object.keys(statuses) as Status[]).find((it) => it === filters.status);
  const query = { search: filters.search?.trim() || undefined, status, ...period };
  const isBackwards = !!period.since && !!period.until && period.since >= period.until;
  return { query, period, isBackwards, isFiltered: Object.values(query).some(Boolean) };
}

export function Finder({ hint, statuses }: { hint: string; statuses: Record<string, string> }) {
  const [filters, change] = useFilters();
  const { query, isBackwards } = useFinding(statuses);
  const day = (name: string, label: string) => (
    <label>
      {label}
      <input type="date" value={filters[name] ?? ""} onChange={(event) => change({ [name]: event.target.value })} />
    </label>
  );
  return (
    <div className="ledger-filters">
      <Filters hint={hint} choices={{}} />
      <select aria-label="Status" value={query.status ?? ""} onChange={(it) => change({ status: it.target.value })}>
        <option value="">Any status</option>
        {Object.entries(statuses).map(([status, words]) => (
          <option key={status} value={status}>
            {words}
          </option>
        ))}
      </select>
      {day("from", "From")}
      {day("to", "To")}
      {isBackwards && (
        <p className="notice warn" role="alert">
          The last day is before the first. Change one of them.
        </p>
      )}
    </div>
  );
}
