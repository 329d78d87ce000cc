/**
 * Detects a stack overflow that RxJS has swallowed. RxJS's `concatMap` recurses through its queue of synchronous calls.
 * On overflow, a subscriber is marked as stopped with no stack space left to propagate the error, and the stream hangs.
 * The error is then observable only through `config.onStoppedNotification`.
 */
import { config, type GlobalConfig } from 'rxjs';

const listeners = new Set<() => void>();
let previousHandler: GlobalConfig['onStoppedNotification'] = null;

const onStoppedNotification: GlobalConfig['onStoppedNotification'] = (notification, subscriber) => {
  if (notification.kind === 'E' && /Maximum call stack size exceeded/.test(notification.error?.message))
    for (const listener of [...listeners]) listener();
  previousHandler?.(notification, subscriber);
};

/** Returns an unsubscribe function. RxJS does not identify the stream, so all listeners on the thread are called. */
export function onSwallowedOverflow(listener: () => void): () => void {
  if (config.onStoppedNotification !== onStoppedNotification) previousHandler = config.onStoppedNotification;
  config.onStoppedNotification = onStoppedNotification;
  listeners.add(listener);
  return () => {
    listeners.delete(listener);
    if (listeners.size === 0 && config.onStoppedNotification === onStoppedNotification)
      config.onStoppedNotification = previousHandler;
  };
}
