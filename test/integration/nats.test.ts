import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { appendFileSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { type AddressInfo, createServer } from 'node:net';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { JetStreamApiError, jetstream, jetstreamManager, type StreamConfig } from '@nats-io/jetstream';
import { connect } from '@nats-io/transport-node';
import { from, map, range } from 'millrace';
import { fromNats, writeNats } from 'millrace/nats';
import { collect } from 'millrace/testing';
import { expect, inject, onTestFinished, test, vi } from 'vitest';
import { NODE } from '../../dsl/flow.ts';
import { createServiceDirectory, findFreePorts, findProgram, startService } from '../../scripts/services.mjs';
import { Server, type Session } from '../../src/connectors/nats/connection.ts';
import { createJobSource, createProject } from '../support/cli.ts';
import { interceptCommit } from '../support/commits.ts';
import { createTempDirectory, listFileNames, parseNdjson, readText } from '../support/files.ts';
import { createRange, createThrowingMapper, waitUntilStable } from '../support/records.ts';
import { startStream } from '../support/streams.ts';
import { startDisconnectingProxy } from './support.ts';

const url = inject('natsUrl');
const { host, username: user, password: pass } = new URL(url);
const IMPORTS = "import { fromNats, writeNats } from 'millrace/nats';";

async function createTestStream(config: Partial<StreamConfig> = {}) {
  const connection = await connect({ servers: host, user, pass });
  onTestFinished(() => connection.close());
  const { streams } = await jetstreamManager(connection);
  const stream = randomUUID();
  const createStream = () => streams.add({ name: stream, subjects: [`${stream}.>`], ...config });
  await createStream();
  const subject = `${stream}.a`;
  const countMessages = async () => (await streams.info(stream)).state.messages;
  const publishValues = (values: unknown[], targetSubject = subject) =>
    Promise.all(values.map((value) => jetstream(connection).publish(targetSubject, String(value))));
  async function readAllMessages(): Promise<unknown[]> {
    const values: unknown[] = [];
    const messageCount = await countMessages();
    if (messageCount === 0) return values;
    for await (const message of await (await jetstream(connection).consumers.get(stream)).consume())
      if (values.push(message.json()) === messageCount) break;
    return values;
  }
  return { stream, subject, streams, createStream, countMessages, publishValues, readAllMessages };
}

/** Returns a proxy URL that resets the first connections after a given number of bytes. */
async function createFlakyProxy(direction: 'up' | 'down', afterBytes: number) {
  const disconnects = { remaining: 3 };
  const proxyUrl = await startDisconnectingProxy(
    url,
    (bytes) => bytes[direction] > afterBytes && disconnects.remaining > 0 && disconnects.remaining-- > 0,
  );
  return { disconnects, proxyUrl };
}

/** Starts a server with `config`, on `port` or a free one. */
async function startNatsServer(config: string, port?: number) {
  const directory = createServiceDirectory('nats');
  port ??= (await findFreePorts(1))[0];
  writeFileSync(join(directory, 'config'), `listen: "127.0.0.1:${port}"\n${config}`);
  const program = findProgram('nats-server', 'apt-get install nats-server');
  const assertReady = () => expect(readFileSync(join(directory, 'log'), 'utf8')).toContain('Server is ready');
  const { stop } = await startService({ directory, program, args: ['-c', 'config'], checkReady: assertReady });
  onTestFinished(stop);
  return { port, stop, url: `nats://127.0.0.1:${port}` };
}

const createRunOptions = () => ({ settings: { 'state.dir': createTempDirectory() }, splitSize: 500 });

async function openReader(stream: string, extraOptions = {}, position?: unknown) {
  const { source } = fromNats(url, { stream, ...extraOptions })[NODE];
  const run = { rejectLines: async () => {} };
  const reader = source.open((await source.listSplits()).details, 0, { position, run });
  onTestFinished(() => reader.close());
  async function readRecords(recordCount: number): Promise<unknown[]> {
    const records: unknown[] = [];
    while (records.length < recordCount) records.push(...(await reader.read()));
    return records;
  }
  return { reader, readRecords };
}

test('existing and new messages on a subject are read in order', async () => {
  const { stream, subject, publishValues } = await createTestStream();
  for (const n of createRange(6)) await publishValues([n], n % 2 ? `${stream}.b` : subject);
  const { waitForRecords } = startStream(fromNats(url, { stream, subject }));
  await waitForRecords([0, 2, 4]);
  await publishValues(['{"é":6}']);
  await waitForRecords([0, 2, 4, { é: 6 }]);
});

test("a subject outside the stream fails with that subject and the stream's subjects", async () => {
  const { stream } = await createTestStream();
  expect(await startStream(fromNats(url, { stream, subject: 'other.a' })).failure).toMatchObject({
    code: 'DATABASE_ERROR',
    message: expect.stringContaining(
      `subject is 'other.a', expected a subset of the stream's subjects [ '${stream}.>' ]`,
    ),
  });
});

test('a connection reset neither loses nor duplicates a message', async () => {
  const { stream, publishValues } = await createTestStream();
  await publishValues(createRange(3000));
  const { disconnects, proxyUrl } = await createFlakyProxy('down', 100_000);
  await startStream(fromNats(proxyUrl, { stream })).waitForRecords(createRange(3000));
  expect(disconnects.remaining).toBe(0);
});

test('an idle reader bounds its prefetch and reports its lag', async () => {
  const { stream, publishValues } = await createTestStream();
  await publishValues(createRange(200).map(() => `"${'x'.repeat(100_000)}"`));
  const { reader, readRecords } = await openReader(stream);
  await expect.poll(() => reader.queue.length).toBeGreaterThan(0);
  expect(await waitUntilStable(() => reader.queue.length)).toBeLessThan(45);
  expect(reader.getLag()).toEqual({ records: 200 });
  expect(await readRecords(200)).toHaveLength(200);
});

test('a message that is not JSON fails the run with its sequence, or is rejected', async () => {
  const { stream, publishValues } = await createTestStream();
  await publishValues([1, 'invalid', 2]);
  const failingRun = startStream(fromNats(url, { stream }));
  expect((await failingRun.failure).message).toContain(`${host}/${stream}:2: this message is not valid JSON`);
  const { waitForRecords, directory } = startStream(fromNats(url, { stream, onError: 'reject' }));
  await waitForRecords([1, 2]);
  const readRejects = () => parseNdjson(readText(directory, 'rejects', listFileNames(join(directory, 'rejects'))[0]));
  await expect.poll(readRejects).toMatchObject([{ line: 2, text: 'invalid' }]);
});

test('reports unread messages removed by retention, and a recreated stream', async () => {
  const { stream, streams, publishValues, createStream } = await createTestStream({ max_msgs: 3 });
  await publishValues([1, 2]);
  const { reader, readRecords } = await openReader(stream);
  await readRecords(2);
  const position = reader.getPosition();
  reader.close();
  await publishValues([3, 4, 5, 6, 7]);
  await streams.update(stream, { max_msgs: 10 });
  const resumeReading = async (extraOptions = {}) => (await openReader(stream, extraOptions, position)).readRecords(3);
  await expect(resumeReading()).rejects.toThrow('messages 3 to 4 were removed before they were read');
  expect(await resumeReading({ onError: 'reject' })).toEqual([5, 6, 7]);
  await streams.delete(stream);
  await createStream();
  await publishValues([1, 2, 3]);
  await expect(resumeReading()).rejects.toThrow('deleted and recreated');
});

test("the expiry of other subjects' messages is not reported as data loss", async () => {
  const { stream, subject, streams, publishValues } = await createTestStream();
  const { reader, readRecords } = await openReader(stream, { subject });
  await publishValues([1]);
  await readRecords(1);
  await publishValues([0, 0], `${stream}.b`);
  while (reader.getPosition().next < 4) await reader.read();
  await streams.purge(stream);
  await publishValues([2]);
  expect(await readRecords(1)).toEqual([2]);
});

test('a batch run publishes in order, and a failed run publishes nothing', async () => {
  const { stream, subject, readAllMessages } = await createTestStream({ max_msg_size: 1000 });
  const writeFlow = (flow) => collect(flow.pipe(writeNats(url, { subject })), createRunOptions());
  await expect(writeFlow(range(5000).pipe(map(createThrowingMapper(4000))))).rejects.toThrow('bad 4000');
  await expect(writeFlow(from(['a', 'x'.repeat(1000)]))).rejects.toThrow(
    `received a record of 1002 bytes, expected at most 872 for the stream ${stream}.`,
  );
  await writeFlow(from([]));
  expect(await readAllMessages()).toEqual([]);
  await writeFlow(range(5000));
  expect(await readAllMessages()).toEqual(createRange(5000));
});

test('a full stream is rejected before anything is published', async () => {
  const { subject, countMessages } = await createTestStream({ max_msgs: 5, discard: 'new' as never });
  await expect(collect(range(6).pipe(writeNats(url, { subject })), createRunOptions())).rejects.toThrow(
    'no capacity for 6 more messages: max_msgs is 5, expected at least 6',
  );
  expect(await countMessages()).toBe(0);
});

test('a retried commit publishes once, even after the duplicate window', async () => {
  const { subject, readAllMessages } = await createTestStream({ duplicate_window: 100e6 });
  const { disconnects, proxyUrl } = await createFlakyProxy('up', 150_000);
  const commitTwice = async ({ commit }) => {
    await commit();
    await commit();
  };
  await collect(
    interceptCommit(commitTwice, range(8000), () => writeNats(proxyUrl, { subject })),
    createRunOptions(),
  );
  expect(disconnects.remaining).toBe(0);
  expect(await readAllMessages()).toEqual(createRange(8000));
});

test.each(['fromNats', 'follow'])('from %s, each record is published once through kill -9', async (kind) => {
  const [input, output] = [await createTestStream(), await createTestStream({ duplicate_window: 100e6 })];
  const source =
    kind === 'follow'
      ? "m.readNdjson('in.log', { follow: true })"
      : `fromNats('${url}', { stream: '${input.stream}' })`;
  const flow = `${source}.pipe(writeNats('${url}', { subject: '${output.subject}' }))`;
  const { startCli, directory } = createProject({ 'job.ts': createJobSource(flow, '', IMPORTS), 'in.log': '' });
  const logPath = join(directory, 'in.log');
  let sentCount = 0;
  async function sendBatch(): Promise<void> {
    const values = createRange(1500).map(() => sentCount++);
    if (kind === 'follow') appendFileSync(logPath, `${values.join('\n')}\n`);
    else await input.publishValues(values);
  }
  for (const round of createRange(4)) {
    const previousCount = await output.countMessages();
    await sendBatch();
    const args = ['run', 'job.ts', '--set', 'checkpoint.interval=50ms', ...(round > 0 ? ['--resume'] : [])];
    const { child, exitResult } = startCli(args);
    while ((await output.countMessages()) === previousCount && child.exitCode === null) await sleep(2);
    await sendBatch();
    if (round === 3) await expect.poll(() => output.countMessages()).toBeGreaterThanOrEqual(sentCount);
    await sleep(30 * round);
    child.kill('SIGKILL');
    const { code, stderr } = await exitResult;
    expect(code, stderr).toBe(null);
    expect(stderr).not.toContain(pass);
    await sendBatch();
    renameSync(logPath, `${logPath}.${round}`);
    appendFileSync(logPath, '');
  }
  expect(await output.readAllMessages()).toEqual(createRange(sentCount - 1500));
});

test('a connection error names the address and the cause, but not the password', async () => {
  const [port] = await findFreePorts(1);
  const { stream } = await createTestStream({ retention: 'workqueue' as never });
  const cases = [
    [fromNats(url, { stream: 'none' }), `fromNats cannot read none (${host}): there is no such stream`],
    [fromNats(url, { stream }), "the stream's retention is workqueue, expected limits"],
    [fromNats(`nats://${user}:x${pass}@${host}`, { stream }), `(${host}): the server refused the credentials`],
    [fromNats(`nats://${pass}@127.0.0.1:${port}`, { stream }), `(127.0.0.1:${port}): the connection was refused`],
    [range(1).pipe(writeNats(url, { subject: 'none' })), `write to none (${host}): no stream matches the subject`],
  ] as const;
  for (const [flow, message] of cases) {
    const error = await startStream(flow).failure;
    expect(error.message).toContain(message);
    expect(JSON.stringify([error, error.stack, flow[NODE].name])).not.toContain(pass);
  }
  expect(() => fromNats('nats://user:12/ss@127.0.0.1', { stream })).toThrow(/is not a NATS URL/);
  for (const subject of ['a.*', 'a b', 'a\r\nPUB', '']) expect(() => writeNats(url, { subject })).toThrow(/subject/);
});

test('an interrupted commit to a work queue publishes once', async () => {
  const { subject, countMessages } = await createTestStream({ retention: 'workqueue' as never });
  const disconnects = { remaining: 1 };
  const proxyUrl = await startDisconnectingProxy(url, ({ up }) => up > 200_000 && disconnects.remaining-- > 0);
  await collect(range(3000).pipe(writeNats(proxyUrl, { subject })), createRunOptions());
  expect(disconnects.remaining).toBeLessThan(1);
  expect(await countMessages()).toBe(3000);
});

test.each([
  [
    { max_msgs_per_subject: 5, discard: 'new', discard_new_per_subject: true },
    'no capacity for 6 more messages: max_msgs_per_subject is 5, expected at least 6',
  ],
  [{ no_ack: true }, 'has no_ack set'],
])('a stream with %o is rejected before anything is published', async (config, message) => {
  const { subject, countMessages } = await createTestStream(config as never);
  await expect(collect(range(6).pipe(writeNats(url, { subject })), createRunOptions())).rejects.toThrow(message);
  expect(await countMessages()).toBe(0);
});

test("fetches respect the server's batch size limit", async () => {
  const { url: limitedUrl } = await startNatsServer('jetstream { store_dir: ".", limits { max_request_batch: 10 } }');
  await new Server(limitedUrl, 'test').runInSession('add', ({ manager }) =>
    manager.streams.add({ name: 'S', subjects: ['s'] }),
  );
  await collect(range(35).pipe(writeNats(limitedUrl, { subject: 's' })), createRunOptions());
  await startStream(fromNats(limitedUrl, { stream: 'S' })).waitForRecords(createRange(35));
});

test('a reader continues after the server is killed and restarted', async () => {
  const config = `jetstream { store_dir: "${createTempDirectory()}" }`;
  const { url: serverUrl, port, stop } = await startNatsServer(config);
  const server = new Server(serverUrl, 'test');
  const publishValue = (value: number) =>
    server.runInSession('publish', ({ client }) => client.publish('s', String(value)));
  await server.runInSession('add', ({ manager }) => manager.streams.add({ name: 'S', subjects: ['s'] }));
  await publishValue(1);
  const { waitForRecords } = startStream(fromNats(serverUrl, { stream: 'S' }));
  await waitForRecords([1]);
  await stop();
  await startNatsServer(config, port);
  await publishValue(2);
  await waitForRecords([1, 2]);
});

test('a published message has Nats-Msg-Id as its only header', async () => {
  const { stream, subject, streams } = await createTestStream();
  await collect(range(2).pipe(writeNats(url, { subject })), createRunOptions());
  const message = await streams.getMessage(stream, { seq: 2 });
  expect([...message.header]).toEqual([['Nats-Msg-Id', [expect.stringMatching(/^[\da-f-]{36}-1$/)]]]);
});

/** Runs an operation until its first failure. Returns the reported cause, and whether a retry would follow. */
async function classifyFailure(serverUrl: string, callback: (session: Session) => Promise<unknown>) {
  const retryController = new AbortController();
  using errorSpy = vi.spyOn(console, 'error').mockImplementation(() => retryController.abort());
  const error = await new Server(serverUrl, 'test')
    .runWithRetries('run', callback, retryController.signal)
    .catch((error) => error);
  const isRetried = retryController.signal.aborted;
  const message = isRetried ? errorSpy.mock.calls[0][0] : error.message;
  return { cause: /^test cannot run \([\d.:]+\): (.*?)\.(?: Retrying for up to 2m\.)?$/.exec(message)?.[1], isRetried };
}

const getStreamInfo = ({ manager }: Session) => manager.streams.info('none');

test('a refused connection is retried, and refused credentials are not', async () => {
  const [port] = await findFreePorts(1);
  expect(await classifyFailure(`nats://127.0.0.1:${port}`, getStreamInfo)).toEqual({
    cause: 'the connection was refused',
    isRetried: true,
  });
  for (const credentials of ['', `${user}:wrong@`, 'token@']) {
    expect(await classifyFailure(`nats://${credentials}${host}`, getStreamInfo)).toEqual({
      cause: 'the server refused the credentials',
      isRetried: false,
    });
  }
});

test('an authentication timeout is retried', async () => {
  const server = createServer((socket) => {
    socket.on('error', () => {}).write('INFO {"version":"2.9.10","headers":true,"max_payload":1048576}\r\n');
    socket.once('data', () => socket.end("-ERR 'Authentication Timeout'\r\n"));
  }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  onTestFinished(() => void server.close());
  expect(await classifyFailure(`nats://127.0.0.1:${(server.address() as AddressInfo).port}`, getStreamInfo)).toEqual({
    cause: 'Authentication Timeout',
    isRetried: true,
  });
});

test('a missing permission, and an account without JetStream, are not retried', async () => {
  const { port } = await startNatsServer(`jetstream { store_dir: "." }
    accounts {
      A { jetstream: enabled, users: [
        { user: noPublish, password: p, permissions: { publish: { deny: ">" } } }
        { user: noSubscribe, password: p, permissions: { subscribe: { deny: ">" } } }
      ] }
      B { users: [{ user: noJetStream, password: p }] }
    }`);
  const classifyUser = (name: string) => classifyFailure(`nats://${name}:p@127.0.0.1:${port}`, getStreamInfo);
  expect(await classifyUser('noPublish')).toEqual({ cause: 'the user lacks a permission', isRetried: false });
  expect(await classifyUser('noSubscribe')).toEqual({ cause: 'the user lacks a permission', isRetried: false });
  expect(await classifyUser('noJetStream')).toEqual({ cause: 'JetStream not enabled for account', isRetried: false });
});

test('a request without responders, and one that times out, are retried', async () => {
  const noResponders = { cause: 'JetStream did not respond', isRetried: true };
  expect(await classifyFailure((await startNatsServer('')).url, getStreamInfo)).toEqual(noResponders);
  expect(await classifyFailure(url, ({ client }) => client.publish('no.stream', '1'))).toEqual(noResponders);
  const publishWithoutReply = ({ connection, client }: Session) => {
    connection.subscribe('no.reply');
    return client.publish('no.reply', '1', { timeout: 50 });
  };
  expect(await classifyFailure(url, publishWithoutReply)).toEqual({
    cause: 'the request timed out',
    isRetried: true,
  });
});

test('a missing consumer is retried, and a missing stream or a refused message is not', async () => {
  const { stream, subject } = await createTestStream();
  expect(await classifyFailure(url, ({ manager }) => manager.consumers.info(stream, 'none'))).toEqual({
    cause: 'consumer not found',
    isRetried: true,
  });
  expect(await classifyFailure(url, getStreamInfo)).toEqual({ cause: 'there is no such stream', isRetried: false });
  const publishAfterGap = ({ client }: Session) => client.publish(subject, '1', { expect: { lastSequence: 7 } });
  expect(await classifyFailure(url, publishAfterGap)).toEqual({ cause: 'wrong last sequence: 0', isRetried: false });
});

test.each([10008, 10118, 10119])('retries a stream that is unavailable with code %i', async (code) => {
  const failures = [new JetStreamApiError({ code: 500, err_code: code, description: 'unavailable' })];
  const failOnce = async () => (failures.length > 0 ? Promise.reject(failures.pop()) : 'read');
  expect(await new Server(url, 'fromNats').runWithRetries('read', failOnce)).toBe('read');
});
