/** Controls for actions that modify server state. `ActionOutcome` shows each result at the bottom of the page. */
import { useLayoutEffect, useRef, useState } from 'preact/hooks';
import type { ApiError } from '../api.ts';
import { connection, refreshData } from '../live.ts';
import { ObservableValue, useObservableValue } from '../observable-value.ts';
import { ErrorNotice } from './basics.tsx';

const NOTICE_DURATION_MS = 5000;

const outcome = new ObservableValue<string | ApiError | undefined>(undefined);

connection.subscribe((state) => state === 'leader' && outcome.set(undefined));

/** Performs an action. If it resolves to a string, the string is shown as a success notice. */
type ActionHandler = () => Promise<unknown>;

export function useAction(): [isBusy: boolean, runAction: (onAction: ActionHandler) => Promise<void>] {
  const [isBusy, setBusy] = useState(false);
  async function runAction(onAction: ActionHandler) {
    if (isBusy) return;
    setBusy(true);
    outcome.set(undefined);
    try {
      const notice = await onAction();
      if (typeof notice === 'string') outcome.set(notice);
      setTimeout(() => outcome.value === notice && outcome.set(undefined), NOTICE_DURATION_MS);
    } catch (error) {
      outcome.set(error as ApiError);
    }
    setBusy(false);
    refreshData();
  }
  return [isBusy, runAction];
}

export function ActionButton({
  name,
  onAction,
  isPrimary,
}: {
  name: string;
  onAction: ActionHandler;
  isPrimary?: boolean;
}) {
  const [isBusy, runAction] = useAction();
  const button = useRef<HTMLButtonElement>(null);
  // A button often unmounts after its action. Moves keyboard focus to the parent element when that happens.
  useLayoutEffect(() => {
    const element = button.current as HTMLButtonElement;
    return () => {
      const parent = element.parentElement;
      if (document.activeElement !== element || !parent) return;
      parent.tabIndex = -1;
      parent.focus({ preventScroll: true });
    };
  }, []);
  // Uses `aria-disabled` because `disabled` would remove keyboard focus.
  return (
    <button
      ref={button}
      type="button"
      class={isPrimary ? 'primary' : undefined}
      aria-disabled={isBusy}
      onClick={() => runAction(onAction)}
    >
      {name}
    </button>
  );
}

export function ActionOutcome() {
  const currentOutcome = useObservableValue(outcome);
  return (
    <div class="outcome" aria-live="polite">
      {typeof currentOutcome === 'string' ? (
        <p class="notice">{currentOutcome}</p>
      ) : (
        currentOutcome && <ErrorNotice error={currentOutcome} />
      )}
      {currentOutcome && (
        <button type="button" onClick={() => outcome.set(undefined)}>
          Dismiss
        </button>
      )}
    </div>
  );
}
