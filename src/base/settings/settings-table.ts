/** The single definition of each setting's name, type, default, range and description. */
import {
  booleanType,
  createDurationType,
  createEnumType,
  createIntegerType,
  createNullableType,
  createSizeType,
  postgresUrlType,
  rateType,
  stringType,
  type ValueType,
  webhookUrlType,
} from './setting-types.ts';
import { KB, MB } from './units.ts';

export interface Setting<T> {
  type: ValueType<T>;
  default: string;
  description: string;
}

const defineSetting = <T>(type: ValueType<T>, defaultValue: string, description: string): Setting<T> => ({
  type,
  default: defaultValue,
  description,
});

// biome-ignore format: one setting per line
export const SETTINGS = {
  'job.retries': defineSetting(createIntegerType(0), '0', 'Maximum retries of a failed run.'),
  'job.retry-interval': defineSetting(createDurationType(), '30s', 'The delay between attempts of a run.'),
  'job.concurrency': defineSetting(createIntegerType(1), '1', 'Maximum concurrent runs of one job on a server.'),
  'job.overlap': defineSetting(createEnumType('skip', 'queue', 'replace'), 'skip', 'How a trigger that exceeds job.concurrency is handled.'),
  'job.timeout': defineSetting(createNullableType('none', createDurationType(1)), 'none', 'A run is cancelled after this duration.'),
  'job.schedule': defineSetting(createNullableType('none', stringType), 'none', 'When a server starts the job: a cron expression, every 5m, 5s after finish, or an ISO time.'),
  'job.time-zone': defineSetting(stringType, 'UTC', 'The time zone of a cron schedule.'),
  'job.misfire': defineSetting(createEnumType('skip', 'once', 'catch-up'), 'once', 'How triggers missed during downtime are handled.'),
  'job.alert-url': defineSetting(createNullableType('none', webhookUrlType), 'none', 'A webhook that a server calls once when a run fails permanently, times out or finds no worker.'),
  'history.policy': defineSetting(createEnumType('last-n', 'last-n-per-state', 'max-age'), 'last-n', 'Which finished runs are kept.'),
  'history.keep': defineSetting(createIntegerType(1), '300', 'How many finished runs of a job are kept, under the last-n policies.'),
  'history.max-age': defineSetting(createNullableType('none', createDurationType(1)), 'none', 'How long finished runs are kept, under the max-age policy.'),

  'task.per-worker-concurrency': defineSetting(createIntegerType(1), '5', 'Maximum concurrent subtasks per operator and worker.'),
  'task.global-concurrency': defineSetting(createIntegerType(1), '1000', 'Maximum concurrent subtasks per operator across all workers, and the default limit of mergeMap.'),
  'task.retries': defineSetting(createIntegerType(0), '0', 'Maximum retries of a failed task, call or subtask.'),
  'task.retry-interval': defineSetting(createDurationType(), '0s', 'The delay between attempts of a task, call or subtask.'),
  'task.timeout': defineSetting(createNullableType('none', createDurationType(1)), 'none', 'The timeout per call. On expiry its signal aborts, and a call that ignores the signal is killed.'),
  'task.failover': defineSetting(booleanType, 'true', "A lost worker's tasks restart on another worker, without counting toward task.retries."),
  'task.max-crashes': defineSetting(createIntegerType(1), '3', 'A task that has crashed this many workers fails.'),
  'task.distribution': defineSetting(createEnumType('push', 'pull'), 'push', 'Whether the coordinator assigns subtasks, or workers request them.'),
  'task.policy': defineSetting(createEnumType('round-robin', 'worker-load'), 'round-robin', 'How push chooses a worker.'),
  'task.rate': defineSetting(createNullableType('none', rateType), 'none', 'Maximum start rate across all workers. Starts are evenly spaced.'),
  'task.pull-size': defineSetting(createIntegerType(1), '5', 'Subtasks that a worker requests per pull.'),
  'task.queue-capacity': defineSetting(createIntegerType(1), '10', 'Maximum pulled subtasks queued on a worker.'),
  'coordinator.executes': defineSetting(booleanType, 'true', "Whether a server's machine also runs a worker."),

  'sink.max-buffer-size': defineSetting(createSizeType(KB), '32MB', "The size of a task's output buffer. When it is full, the task blocks."),
  'sink.max-broadcast-buffer-size': defineSetting(createSizeType(KB), '200MB', 'The size of a broadcast output buffer, which stores each page once.'),
  'exchange.max-buffer-size': defineSetting(createSizeType(KB), '32MB', "The limit on a task's received and requested input. At the limit, the client stops fetching."),
  'exchange.max-response-size': defineSetting(createSizeType(MB), '16MB', 'The largest HTTP response body.'),
  'exchange.client-threads': defineSetting(createIntegerType(1), '25', 'Maximum concurrent fetches per worker.'),
  'exchange.concurrent-request-multiplier': defineSetting(createIntegerType(1), '3', 'A client keeps at most this × (free buffer ÷ mean response size) fetches open.'),
  'exchange.compression-codec': defineSetting(createEnumType('NONE', 'LZ4', 'ZSTD'), 'NONE', 'How pages are compressed on the wire and in the spool.'),
  'exchange.data-integrity-verification': defineSetting(createEnumType('NONE', 'ABORT', 'RETRY'), 'ABORT', 'On a checksum mismatch, ABORT fails the run and RETRY fetches again. NONE does not check.'),
  'exchange.bypass-loopback': defineSetting(booleanType, 'true', 'Inside a worker, transfer pages directly instead of through HTTP.'),
  'exchange.max-error-duration': defineSetting(createDurationType(), '1m', 'How long a client retries an unreachable output buffer.'),
  'exchange.spool': defineSetting(createNullableType('none', stringType), 'none', "A directory or s3:// URL for stage output, so that only a lost worker's unfinished tasks are rerun."),

  'worker.threads': defineSetting(createNullableType('auto', createIntegerType(1, 1024)), 'auto', 'Executor threads. auto divides the cores among local workers. Reduced if worker.memory is too small.'),
  'worker.memory': defineSetting(createNullableType('auto', createSizeType(16 * MB)), 'auto', "Memory for heaps, buffers and operator state. auto divides half of the machine's or container's memory among local workers."),
  'worker.lease': defineSetting(createDurationType(100), '10s', 'The heartbeat timeout after which a worker is considered lost.'),
  'record.max-size': defineSetting(createSizeType(KB, 500 * MB), '64MB', 'The maximum record size. The error for a larger record includes its location.'),
  'execution.mode': defineSetting(createEnumType('auto', 'streaming'), 'auto', 'streaming runs bounded input as a stream too.'),
  'checkpoint.interval': defineSetting(createNullableType('none', createDurationType(1)), '1s', 'The time between checkpoints of a streaming run.'),
  'state.dir': defineSetting(stringType, '.millrace', 'Where journals and rejects are stored. Created on demand.'),
  'state.url': defineSetting(createNullableType('auto', postgresUrlType), 'auto', 'The SQL database. auto is SQLite in state.dir.'),
  'state.storage': defineSetting(createNullableType('auto', stringType), 'auto', 'A shared directory or s3:// URL for state that is not in SQL. auto is state.dir. Required with PostgreSQL.'),
};

export const ALIASES = { 'cedrusdata.exchange.bypass-loopback': 'exchange.bypass-loopback' } as const;
