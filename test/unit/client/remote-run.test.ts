import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { expect, onTestFinished, test } from 'vitest';
import { Client } from '../../../src/client/client.ts';
import { RemoteRun } from '../../../src/client/remote-run.ts';
import { createTempDirectory } from '../../support/files.ts';

/** Creates a run whose server returns `bodies` in order and truncates every response except the last. */
async function startFixture(...bodies: string[]) {
  const offsets: number[] = [];
  const server = createServer((request, response) => {
    if (request.url === '/healthz') return void response.end();
    offsets.push(Number(/offset=(\d+)/.exec(request.url ?? '')?.[1]));
    if (bodies.length === 1) response.end(bodies[0]);
    else response.write(bodies.shift(), () => response.socket?.destroySoon());
  }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  onTestFinished(() => server.close().closeAllConnections());
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  const client = new Client({ server: url, layers: { set: { 'state.dir': createTempDirectory() } } });
  const notices: string[] = [];
  return { offsets, notices, run: new RemoteRun(client, 'run', (line) => notices.push(line)) };
}

test('a log that is truncated inside an event resumes at that event', async () => {
  const { run, offsets } = await startFixture(
    'id: 1\ndata: "one"\n\n:\n\ndata: "a notice"\n\nid: 2\ndata: "tw',
    'id: 2\ndata: "twö"\n\nevent: end\ndata: {}\n\n',
  );
  const lines: string[] = [];
  await run.readLogs(true, (line) => lines.push(line));
  expect(lines).toEqual(['one', 'a notice', 'twö']);
  expect([offsets, run.logOffset]).toEqual([[0, 1], 2]);
});

test("a log's error event is thrown with its code and hint", async () => {
  const error = { code: 'GONE', message: 'The log was removed.', hint: 'Start the run again.' };
  const { run, offsets } = await startFixture(`event: error\ndata: ${JSON.stringify({ error })}\n\n`);
  await expect(run.readLogs(true, () => {})).rejects.toMatchObject(error);
  expect(offsets).toEqual([0]);
});

test('truncated results resume after the last complete line', async () => {
  const { run, offsets } = await startFixture('1\n2\n3', '3\n');
  const chunks = await Array.fromAsync(run.readResults(new AbortController().signal));
  expect([chunks.map(({ content }) => String(content)).join(''), offsets]).toEqual(['1\n2\n3\n', [0, 2]]);
});

test('a request is retried until the server responds, with one notice', async () => {
  const { run, offsets, notices } = await startFixture('{', '{', '{}');
  await run.cancel();
  expect([offsets.length, notices]).toEqual([3, ['No server is available. Retrying for up to 2m.']]);
});
