import type { Observable } from 'rxjs';
import { NODE } from '../../dsl/flow.ts';
import { runInThread } from '../../dsl/run-in-thread.ts';
import { from } from '../../dsl/sources.ts';
import { createIntegerType, parseValue } from '../base/settings/setting-types.ts';
import type { SettingValues } from '../base/settings/settings.ts';
import { createInThreadCluster } from '../cluster/in-thread.ts';
import type { Summary } from '../coordinator/metrics/run-metrics.ts';
import type { Tuning } from '../plan/operator.ts';
import { createFaultInjector, type Faults } from './faulty-transport.ts';

export interface CollectOptions extends Tuning {
  /** Tasks per stage on each worker. */
  partitions?: number;
  /** The number of in-thread workers, which communicate over loopback HTTP. */
  workers?: number;
  settings?: SettingValues;
  /** Faults to inject. They affect only HTTP exchange requests. */
  faults?: Faults;
  onSummary?(summary: Summary): void;
}

/** Runs `flows` in this thread, through the real planner and exchange, and returns their results. */
export async function collect<T>(
  flows: Observable<T> | readonly Observable<T>[],
  options: CollectOptions = {},
): Promise<T[]> {
  const { partitions = 2, workers = 1, settings, faults, splitSize, stateBytes, onSummary } = options;
  const { chunks, outcome } = runInThread(
    [flows].flat().map((flow) => from(flow)[NODE]),
    {
      cluster: createInThreadCluster({ size: workers, wrapTransport: faults && createFaultInjector(faults) }),
      partitions: parseValue(createIntegerType(1, 1024), partitions, 'partitions'),
      layers: { set: settings },
      tuning: { splitSize, stateBytes },
    },
  );
  const records: T[] = [];
  try {
    for await (const { content } of chunks) for (const record of content) records.push(record as T);
    return records;
  } finally {
    onSummary?.((await outcome).summary);
  }
}
