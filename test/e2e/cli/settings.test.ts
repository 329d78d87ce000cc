import { expect, test } from 'vitest';
import { type CliOptions, createJobSource, createProject } from '../../support/cli.ts';
import { readText } from '../../support/files.ts';

test('the order of precedence is --set, the environment, the job, then --config', async () => {
  const flow = 'm.range(0, 1e6)';
  const { runCli } = createProject({
    'plain.ts': createJobSource(flow),
    'job.ts': createJobSource(flow, "settings: { 'worker.threads': 4 },"),
    config: '# threads\nworker.threads = 3\nworker.memory=4GB\n',
  });
  const getTaskCount = async (args: string[], options?: CliOptions) =>
    JSON.parse((await runCli(['explain', ...args, '--config', 'config', '--format', 'json'], options)).stdout).stages[0]
      .tasks;
  const env = { MILLRACE_WORKER_THREADS: '5' };
  expect(await getTaskCount(['plain.ts'])).toBe(3);
  expect(await getTaskCount(['job.ts'])).toBe(4);
  expect(await getTaskCount(['job.ts'], { env })).toBe(5);
  expect(await getTaskCount(['job.ts', '--set', 'worker.threads=6'], { env })).toBe(6);
});

test('settings lists each value with its origin', async () => {
  const { stdout } = await createProject({}).runCli(['settings', '--json', '--set', 'exchange.compression-codec=lz4']);
  expect(JSON.parse(stdout)).toEqual(
    expect.arrayContaining([
      expect.objectContaining({ name: 'exchange.compression-codec', value: 'lz4', origin: 'set' }),
      expect.objectContaining({ name: 'sink.max-buffer-size', value: '32MB', origin: 'default' }),
    ]),
  );
});

test.each<[string, string[], CliOptions, RegExp]>([
  ['a value out of range', ['--set', 'worker.threads=0'], {}, /worker\.threads.*cannot be '0'/],
  ['a pair without a value', ['--set', 'worker.threads'], {}, /--set: expected name=value, but got 'worker.threads'/],
  ['a pair with a URL and no name', ['--set', 'postgres://user:secret@localhost/db'], {}, /got 'postgres:\/\/\*{3}'\./],
  ['a misspelt variable', [], { env: { MILLRACE_WORKER_THREAD: '2' } }, /Did you mean MILLRACE_WORKER_THREADS/],
  ['a missing config file', ['--config', 'missing'], {}, /Cannot read missing \(--config\)/],
])('%s is a usage error', async (_, args, options, message) => {
  expect(await createProject({}).runCli(['settings', ...args], options)).toMatchObject({
    code: 2,
    stderr: expect.stringMatching(message),
  });
});

test('the thread count is reduced if worker.memory is too small for worker.threads', async () => {
  const args = ['explain', 'job.ts', '--format', 'json', '--set', 'worker.threads=8', '--set', 'worker.memory=384MB'];
  const { stdout } = await createProject({ 'job.ts': createJobSource('m.range(0, 1e6)') }).runCli(args);
  expect(JSON.parse(stdout).stages[0].tasks).toBe(3);
});

test('an environment variable sets a setting whose name has hyphens', async () => {
  const { directory, runJob } = createProject({
    'job.ts': createJobSource("m.range(0, 2000).pipe(m.map(() => 'x'.repeat(500)), m.repartition())"),
  });
  await runJob(['--workers', '2', '--summary', 'summary.json'], {
    env: { MILLRACE_EXCHANGE_COMPRESSION_CODEC: 'zstd' },
  });
  const { rawBytes, wireBytes, bypassedBytes } = JSON.parse(readText(directory, 'summary.json')).exchange;
  expect(wireBytes).toBeLessThan((rawBytes - bypassedBytes) / 4);
});

test('the defaults match the documented values', async () => {
  const { stdout } = await createProject({}).runCli(['settings', '--json']);
  expect(JSON.parse(stdout).map(({ name, value }) => `${name}=${value}`)).toEqual(
    `job.retries=0 job.retry-interval=30s job.concurrency=1 job.overlap=skip job.timeout=none job.schedule=none
    job.time-zone=UTC job.misfire=once job.alert-url=none history.policy=last-n history.keep=300 history.max-age=none
    task.per-worker-concurrency=5 task.global-concurrency=1000 task.retries=0 task.retry-interval=0s task.timeout=none
    task.failover=true task.max-crashes=3 task.distribution=push task.policy=round-robin task.rate=none task.pull-size=5
    task.queue-capacity=10 coordinator.executes=true sink.max-buffer-size=32MB sink.max-broadcast-buffer-size=200MB
    exchange.max-buffer-size=32MB exchange.max-response-size=16MB exchange.client-threads=25
    exchange.concurrent-request-multiplier=3 exchange.compression-codec=NONE exchange.data-integrity-verification=ABORT
    exchange.bypass-loopback=true exchange.max-error-duration=1m exchange.spool=none worker.threads=auto
    worker.memory=auto worker.lease=10s record.max-size=64MB execution.mode=auto checkpoint.interval=1s
    state.dir=.millrace state.url=auto state.storage=auto`.split(/\s+/),
  );
});
