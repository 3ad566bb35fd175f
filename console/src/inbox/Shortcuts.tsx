import { useEffect, useRef, useState } from "react";
import { useHotkeys } from "react-hotkeys-hook";
import { turnsAway } from "../ui/guard";
import { Dialog, Dismiss } from "../ui/parts";

const KEYS = {
  j: "Open the next",
  k: "Open the one before",
  "/": "Search",
  x: "Select the open one, to decide several at once",
  a: "Approve",
  r: "Reject",
  e: "Change it",
  "?": "Show this list",
};
const BUTTONS: Record<string, string> = { a: "approve", r: "reject", e: "edit" };
const OFF = "counterfoil.shortcuts-off";
/** A letter that is this close to another is part of a word, typed by someone who takes a field to have the focus. */
const WORD_MS = 300;

function isNoShortcut({ repeat, ctrlKey, metaKey, altKey, shiftKey, key, target }: KeyboardEvent) {
  // Some keyboards need Shift for the two that are no letters.
  const isModified = ctrlKey || metaKey || altKey || (shiftKey && !"?/".includes(key));
  const isTyping = target instanceof HTMLInputElement && target.type !== "checkbox";
  return repeat || isModified || isTyping || !!document.querySelector("dialog[open]");
}

/** Returns what presses one of the open card's buttons, unless its key turns out to be part of a word. */
function usePress() {
  const typed = useRef({ key: "", at: -Infinity, isWord: false, timer: 0 }).current;
  useEffect(() => {
    function note({ key, timeStamp }: KeyboardEvent) {
      if (key?.length !== 1) return;
      const isWord = timeStamp - typed.at < WORD_MS && (typed.isWord || key !== typed.key);
      if (isWord) clearTimeout(typed.timer);
      Object.assign(typed, { key, at: timeStamp, isWord });
    }
    const listening = new AbortController();
    addEventListener("keydown", note, { capture: true, signal: listening.signal });
    addEventListener("pointerdown", () => (typed.at = -Infinity), { signal: listening.signal });
    return () => listening.abort();
  }, [typed]);
  return (action: string) => {
    const button = document.querySelector<HTMLElement>(`.detail [data-action=${action}]`);
    clearTimeout(typed.timer);
    if (button && !turnsAway(button) && !typed.isWord)
      typed.timer = setTimeout(() => button.isConnected && button.click(), WORD_MS);
  };
}

export function Shortcuts({ moves }: { moves: Record<"j" | "k" | "/" | "x", () => void> }) {
  const [isOn, setOn] = useState(() => !localStorage.getItem(OFF));
  const [isListed, setListed] = useState(false);
  const press = usePress();
  useHotkeys(
    Object.keys(KEYS),
    (event) => {
      const key = event.key.toLowerCase();
      if (key in BUTTONS) press(BUTTONS[key]);
      else if (key === "?") setListed(true);
      else moves[key as keyof typeof moves]();
    },
    {
      enabled: isOn,
      useKey: true,
      ignoreModifiers: true,
      enableOnFormTags: ["input"],
      ignoreEventWhen: isNoShortcut,
      preventDefault: true,
    },
  );

  function turn(on: boolean) {
    setOn(on);
    if (on) localStorage.removeItem(OFF);
    else localStorage.setItem(OFF, "1");
  }

  return (
    <>
      <button className="keys" onClick={() => setListed(true)}>
        Shortcuts
      </button>
      {isListed && (
        <Dialog title="Keyboard shortcuts" onClose={() => setListed(false)}>
          <dl className="shortcuts">
            {Object.entries(KEYS).map(([key, meaning]) => (
              <div key={key}>
                <dt>
                  <kbd>{key}</kbd>
                </dt>
                <dd>{meaning}</dd>
              </div>
            ))}
          </dl>
          <p className="quiet">After a decision, Enter opens the next. Nothing is decided in a card's first second.</p>
          <label className="check">
            <input type="checkbox" checked={isOn} onChange={({ target }) => turn(target.checked)} />
            Use these keys on this device
          </label>
          <div className="buttons">
            <Dismiss>Close</Dismiss>
          </div>
        </Dialog>
      )}
    </>
  );
}
