import { useMutation } from "@tanstack/react-query";
import { useState } from "react";
import { useSession } from "../session";
import { Dialog, Dismiss } from "../ui/parts";
import { Failure } from "../ui/states";

type Period = { since?: string; until?: string };
type Format = "csv" | "jsonl";

const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

function inWords({ since, until }: Period) {
  const days = [since && `from ${DAY.format(new Date(since))}`, until && `up to ${DAY.format(Date.parse(until) - 1)}`];
  return days.filter(Boolean).join(" ") || "so far";
}

export function Export({ period }: { period: Period }) {
  const [isOpen, setOpen] = useState(false);
  return (
    <>
      <button onClick={() => setOpen(true)}>Export for audit</button>
      {isOpen && <Download period={period} onClose={() => setOpen(false)} />}
    </>
  );
}

function Download({ period, onClose }: { period: Period; onClose: () => void }) {
  const { api } = useSession();
  // A plain link could not carry the key, and would save a file that was cut short as if it were whole.
  const download = useMutation({
    async mutationFn(format: Format) {
      const call = api.GET("/v1/audit", { params: { query: { format, ...period } }, parseAs: "blob" });
      const file = await call.then((it) => it.data).catch(() => undefined);
      if (!file) await api.data(call); // Throws the refusal.
      const link = Object.assign(document.createElement("a"), { download: `audit.${format}` });
      link.href = URL.createObjectURL(file!);
      link.click();
      setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
    },
  });
  const button = (format: Format, words: string, className?: string) => (
    <button type="button" className={className} disabled={download.isPending} onClick={() => download.mutate(format)}>
      {words}
    </button>
  );
  return (
    <Dialog title="Export for audit" onClose={onClose}>
      <p>
        The file has everything that was asked for {inWords(period)}: who asked, who decided, and what happened. The
        search and the status do not narrow it. CSV opens in a spreadsheet.
      </p>
      <Failure error={download.error} />
      <p role="status" className="quiet progress-note">
        {download.isPending && "Fetching it…"}
        {download.isSuccess && `It is in your downloads, as audit.${download.variables}.`}
      </p>
      <div className="buttons">
        <Dismiss>Close</Dismiss>
        {button("jsonl", "JSON Lines")}
        {button("csv", "CSV", "primary")}
      </div>
    </Dialog>
  );
}
