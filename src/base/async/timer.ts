/** `setTimeout` fires immediately if the delay exceeds 31 bits (about 25 days). */
const MAX_TIMEOUT_MS = 2 ** 31 - 1;

/** Like `setTimeout`, but supports any `delayMs`. Returns a cancel function. */
export function setLongTimeout(delayMs: number, callback: () => void): () => void {
  let timer: NodeJS.Timeout;
  const scheduleTimer = (remainingMs: number) => {
    timer =
      remainingMs > MAX_TIMEOUT_MS
        ? setTimeout(scheduleTimer, MAX_TIMEOUT_MS, remainingMs - MAX_TIMEOUT_MS)
        : setTimeout(callback, remainingMs);
  };
  scheduleTimer(delayMs);
  return () => clearTimeout(timer);
}

/** Resolves when `promise` settles or after `timeoutMs`, whichever is first. Ignores a rejection. */
export function waitWithTimeout(promise: Promise<unknown>, timeoutMs: number): Promise<void> {
  return new Promise((resolve) => {
    const timer = setTimeout(resolve, timeoutMs);
    const onSettled = () => {
      clearTimeout(timer);
      resolve();
    };
    promise.then(onSettled, onSettled);
  });
}
