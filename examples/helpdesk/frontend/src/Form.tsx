import { useMutation } from "@tanstack/react-query";
import type { ReactNode } from "react";

type Fields = Record<string, string>;
type Props = { send: (fields: Fields, seen: number) => Promise<unknown>; seen?: number; children: ReactNode };

/**
 * Sends its fields, with the name and value of the button that was pressed, and once for a double click. After a
 * failure it sends the same `seen` again, by which Django knows a second try.
 */
export function Form({ send, seen = 0, children }: Props) {
  const sending = useMutation({ mutationFn: (given: [Fields, number]) => send(...given) });
  return (
    <form
      aria-busy={sending.isPending}
      onClick={(event) => event.detail > 1 && event.preventDefault()}
      onSubmit={(event) => {
        event.preventDefault();
        if (sending.isPending) return;
        const fields = new FormData(event.currentTarget, (event.nativeEvent as SubmitEvent).submitter);
        sending.mutate([Object.fromEntries(fields) as Fields, sending.isError ? sending.variables[1] : seen]);
      }}
    >
      {children}
      <Trouble error={sending.error} />
    </form>
  );
}

export function Trouble({ error }: { error: Error | null }) {
  return (
    error && (
      <p role="alert" className="trouble">
        {error.message}
      </p>
    )
  );
}

type TextProps = { label: string; text: string | null; onChange: (text: string) => void; isMain?: boolean };

export function TextBox({ label, text, onChange, isMain }: TextProps) {
  return (
    <label>
      {label}
      <textarea
        name="text"
        required
        rows={isMain ? 8 : 3}
        autoFocus={isMain}
        value={text ?? ""}
        onChange={(event) => onChange(event.target.value)}
      />
    </label>
  );
}
