/** An operator's call limits, validated when the job is built. Defaults come from the `task.*` settings. */
import {
  createDurationType,
  createEnumType,
  createIntegerType,
  parseValue,
  rateType,
  type ValueType,
} from '../src/base/settings/setting-types.ts';
import type { Duration } from '../src/base/settings/units.ts';
import type { CallSpec } from '../src/operators/calls/call.ts';
import type { Key } from '../src/page/key-words.ts';
import { checkArgument, checkFunction, checkOptions } from './checks.ts';

export interface Limits<T> {
  /** Maximum concurrent calls per worker, across its threads. */
  perWorker?: number;
  /** Maximum concurrent calls across all workers. */
  global?: number;
  /** Maximum start rate across all workers, such as `100/s`. Starts are evenly spaced. */
  rate?: string;
  /** Concurrency and rate limits for calls with the same key, across all workers. */
  perKey?: { key(record: T): Key; limit?: number; rate?: string };
  retries?: number;
  /** The delay before a retry. A function may return `false` to stop retrying. */
  retryInterval?: Duration | ((error: unknown, attempt: number) => Duration | false);
  timeout?: Duration;
  onFailure?: 'fail' | 'reject';
}

export const LIMIT_NAMES = [
  'perWorker',
  'global',
  'rate',
  'perKey',
  'retries',
  'retryInterval',
  'timeout',
  'onFailure',
];

const concurrencyType: ValueType<number> = {
  ...createIntegerType(1),
  parse: (value) => (value === Infinity ? value : createIntegerType(1).parse(value)),
};

export function createCallSpec<T>(name: string, limits: Limits<T>): CallSpec {
  const parseOption = <V>(type: ValueType<V>, value: unknown, optionName: string) =>
    value === undefined ? undefined : parseValue(type, value, `${optionName} of ${name}`);
  const { perKey, retryInterval } = limits;
  if (perKey !== undefined) {
    checkOptions(perKey, ['key', 'limit', 'rate'], `${name}'s perKey`);
    checkFunction(perKey.key, `perKey.key of ${name}`);
    checkArgument(
      (perKey.limit ?? perKey.rate) !== undefined,
      `perKey of ${name}`,
      perKey,
      'an object with a limit or a rate',
    );
  }
  const perWorker = parseOption(concurrencyType, limits.perWorker, 'The perWorker limit');
  const global = parseOption(concurrencyType, limits.global, 'The global limit');
  const intervalMs = parseOption(rateType, limits.rate, 'The rate');
  const keyLimit = parseOption(concurrencyType, perKey?.limit, 'perKey.limit') ?? Infinity;
  const keyIntervalMs = parseOption(rateType, perKey?.rate, 'perKey.rate') ?? 0;
  const retries = parseOption(createIntegerType(0), limits.retries, 'retries');
  const retryDelayMs =
    typeof retryInterval === 'function' ? undefined : parseOption(createDurationType(), retryInterval, 'retryInterval');
  const timeoutMs = parseOption(createDurationType(1), limits.timeout, 'The timeout');
  const rejectsFailures = parseOption(createEnumType('fail', 'reject'), limits.onFailure, 'onFailure') === 'reject';
  return {
    name,
    getKey: perKey?.key,
    getRetryInterval: typeof retryInterval === 'function' ? retryInterval : undefined,
    resolvePolicy({ settings, explicitSettingNames }) {
      // The default per-worker limit (5) would silently cap `global`, so with `global` it applies only if set.
      const hasWorkerLimit =
        name === 'subtasks' && (global === undefined || explicitSettingNames.includes('task.per-worker-concurrency'));
      return {
        name,
        perWorker: perWorker ?? (hasWorkerLimit ? settings['task.per-worker-concurrency'] : Infinity),
        global: global ?? settings['task.global-concurrency'],
        intervalMs: intervalMs ?? settings['task.rate'] ?? 0,
        keyLimit,
        keyIntervalMs,
        retries: retries ?? settings['task.retries'],
        retryDelayMs: retryDelayMs ?? settings['task.retry-interval'],
        timeoutMs: timeoutMs ?? settings['task.timeout'] ?? Infinity,
        rejectsFailures,
      };
    },
  };
}
