/** Runs a node's operator on plain Observables, using the same `Chain` as a task, driven by their notifications. */
import { Observable } from 'rxjs';
import { Queue } from '../base/queue.ts';
import { resolveSettings, type Settings } from '../base/settings/settings.ts';
import type { OperatorSpec } from '../plan/node.ts';
import { type Element, END, type OperatorContext, type RunServices } from '../plan/operator.ts';
import { Chain, type StepResult } from './chain.ts';

let cachedDefaults: Settings | undefined;

export function getDefaultSettings(): Settings {
  cachedDefaults ??= resolveSettings({});
  return cachedDefaults;
}

class ObservableOperatorContext implements OperatorContext {
  readonly taskIndex = 0;
  readonly taskCount = 1;
  readonly targetCount = 1;
  readonly isExchanged = false;
  readonly isBounded = false;
  readonly isPlain = true;
  readonly memoryBytes = Infinity;

  constructor(
    readonly wake: () => void,
    readonly run: RunServices,
  ) {}

  get settings(): Settings {
    return getDefaultSettings();
  }

  isStarved(): boolean {
    return false;
  }

  createSpillFile(): never {
    throw new Error('createSpillFile is not supported on a plain Observable, where memoryBytes is Infinity.');
  }
}

interface PlainRunOptions {
  side?: Observable<unknown>;
  /** The services that the operator uses, if any. */
  run?: Partial<RunServices>;
}

export function runOnObservable<O>(
  spec: OperatorSpec,
  source: Observable<unknown>,
  { side, run }: PlainRunOptions = {},
): Observable<O> {
  return new Observable<O>((subscriber) => {
    const inputs = new Queue<Element>();
    const sideInputs = new Queue<Element>();
    let isDraining = false;
    let wasWoken = false;

    const runStep = (): boolean => {
      let result: StepResult = chain.runStep();
      if (result === 'input' || typeof result === 'number') {
        const element = (result === 'input' ? inputs : sideInputs).shift();
        if (!element) return false;
        result = result === 'input' ? chain.pushElement(element) : chain.pushSideElement(element, result);
      }
      if (typeof result !== 'object') return result === 'progressed';
      if (result.kind === 'batch') for (const record of result.records) subscriber.next(record as O);
      else if (result.kind === 'error') subscriber.error(result.error);
      else if (result.kind === 'watermark' && result.time === Infinity) subscriber.complete();
      return true;
    };
    const drainChain = () => {
      wasWoken = true;
      if (isDraining) return;
      isDraining = true;
      try {
        while (wasWoken && !subscriber.closed) {
          wasWoken = false;
          if (runStep()) wasWoken = true;
        }
      } catch (error) {
        subscriber.error(error);
      }
      isDraining = false;
    };
    const subscribeInput = (observable: Observable<unknown>, queue: Queue<Element>) => {
      const enqueueElement = (element: Element) => {
        queue.push(element);
        drainChain();
      };
      // Add `innerSubscriber` to `subscriber` before subscribing, so that unsubscribing stops even a synchronous source.
      new Observable((innerSubscriber) => {
        subscriber.add(innerSubscriber);
        return innerSubscriber.closed ? undefined : observable.subscribe(innerSubscriber);
      }).subscribe({
        next: (record) => enqueueElement({ kind: 'batch', records: [record] }),
        error: (error) => enqueueElement({ kind: 'error', error }),
        complete: () => enqueueElement(END),
      });
    };

    const chain = new Chain([spec.createOperator(new ObservableOperatorContext(drainChain, run as RunServices))]);
    subscriber.add(() => chain.close());
    drainChain();
    if (side) subscribeInput(side, sideInputs);
    subscribeInput(source, inputs);
  });
}
