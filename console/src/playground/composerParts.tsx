import type { ReactNode } from "react";
import { useValidity } from "../ui/form/Input";
import { Dialog, Dismiss } from "../ui/parts";
import type { Run } from "./lastRun";

export function MessageField({
  text,
  isSending,
  onChange,
}: {
  text: string;
  isSending: boolean;
  onChange: (it: string) => void;
}) {
  const control = useValidity<HTMLTextAreaElement>(text.trim() ? "" : "Write a message.");
  return (
    <textarea
      ref={control}
      aria-label="Message"
      placeholder="Write a message. Enter sends it."
      rows={2}
      readOnly={isSending}
      value={text}
      onChange={(event) => onChange(event.target.value)}
      onKeyDown={(event) => {
        if (event.key !== "Enter" || event.shiftKey || event.nativeEvent.isComposing) return;
        event.preventDefault();
        if (!isSending && !event.repeat) event.currentTarget.form?.requestSubmit();
      }}
    />
  );
}

/** It opens when one of its fields is invalid, or the browser could not point at that field. */
export const Extra = ({ title, isOpen, children }: { title: string; isOpen?: boolean; children: ReactNode }) => (
  <details open={isOpen} onInvalid={(event) => (event.currentTarget.open = true)}>
    <summary>{title}</summary>
    {children}
  </details>
);

export function Superseding({ run, onClose, onConfirm }: { run: Run; onClose: () => void; onConfirm: () => void }) {
  const awaited = run.approvals.length ? "an approval" : run.questions.length ? "an answer" : "something to happen";
  const isWaiting = run.status === "waiting";
  return (
    <Dialog title={isWaiting ? `It is still waiting for ${awaited}` : "It is still working"} onClose={onClose}>
      <p>
        To send this now, it has to stop{isWaiting && ", and what it waits for is withdrawn"}. What it has already done
        is not undone. If you wait, what you typed is kept.
      </p>
      <div className="buttons">
        <Dismiss>Wait</Dismiss>
        <button className="danger" onClick={onConfirm}>
          Stop it and send this
        </button>
      </div>
    </Dialog>
  );
}
