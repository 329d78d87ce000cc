import { Queue } from '../base/queue.ts';
import { SignalAligner } from '../base/signal-aligner.ts';
import type { Element } from '../plan/operator.ts';

export interface Input {
  /** Returns the next element, or `undefined` if none is available. The input then wakes the task when one arrives. */
  poll(): Element | undefined;
  /** May be called more than once. */
  close(): void;
}

/** Merges `inputs` into one input that polls them round-robin and aligns their signals. */
export function mergeInputs(inputs: Input[]): Input {
  if (inputs.length === 1) return inputs[0];
  const signals = new Queue<Element>();
  const aligner = new SignalAligner(inputs.length, (signal) => signals.push(signal));
  let index = 0;
  return {
    poll() {
      for (let emptyPollCount = 0; emptyPollCount < inputs.length && signals.length === 0;) {
        index = (index + 1) % inputs.length;
        const element = aligner.isReadable(index) ? inputs[index].poll() : undefined;
        emptyPollCount = element ? 0 : emptyPollCount + 1;
        if (element?.kind === 'watermark') aligner.advanceWatermark(index, element.time);
        else if (element?.kind === 'barrier') aligner.receiveBarrier(index, element.id);
        else if (element) return element;
      }
      return signals.shift();
    },
    close() {
      for (const input of inputs) input.close();
    },
  };
}
