import { once } from 'node:events';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { json } from 'node:stream/consumers';
import pino from 'pino';
import { expect, onTestFinished } from 'vitest';
import type { LineChunk, Overrides } from '../../../src/client/api-types.ts';
import { packJob } from '../../../src/cluster/deployment.ts';
import { Service } from '../../../src/server/service.ts';
import { createTempDirectory } from '../../support/files.ts';
import { openTestDatabase } from '../store/suite.ts';

export const NEVER_ABORTED_SIGNAL = new AbortController().signal;

export async function collectText(chunks: AsyncIterable<LineChunk>): Promise<string> {
  let text = '';
  for await (const { bytes } of chunks) text += Buffer.from(bytes);
  return text;
}

/** Bundles a job named `j`. In `flow`, `logEntry(text)` appends to `trace.log`, and `await waitForRelease(name)` waits for a file. */
function createBundle(directory: string, flow: string, jobOptionsSource = ''): Promise<Uint8Array> {
  const source = `import * as m from 'millrace';
    import { appendFileSync, existsSync } from 'node:fs';
    const directory = ${JSON.stringify(directory)};
    const logEntry = (text) => appendFileSync(directory + '/trace.log', text + '\\n');
    const waitForRelease = async (name) => { while (!existsSync(directory + '/' + name)) await new Promise((resolve) => setTimeout(resolve, 10)); };
    export default m.job({ name: 'j', ${jobOptionsSource} flow: (params, run) => ${flow} });`;
  return packJob(join(createTempDirectory({ 'job.ts': source }), 'job.ts'));
}

/** In-process servers that share a directory, and the database in `settings` if one is set. */
export function createServiceFixture(settings: Record<string, unknown> = {}) {
  const directory = createTempDirectory();
  const baseSettings = { 'state.dir': directory, 'state.storage': directory, 'worker.threads': 1, ...settings };
  return {
    directory,
    openDatabase: () => openTestDatabase({ 'state.url': null, ...baseSettings }),
    async openService(options = {}, extraSettings = {}) {
      const log = pino({ level: 'silent' });
      const service = await Service.open({
        layers: { set: { ...baseSettings, ...extraSettings } },
        workerCount: 1,
        log,
        ...options,
      });
      onTestFinished(() => service.close());
      return Object.assign(service, {
        deployFlow: async (flow: string, overrides: Overrides = {}, jobOptionsSource = '') =>
          service.deployJob(await createBundle(directory, flow, jobOptionsSource), overrides),
        readOutput: (id: string, offset = 0) => collectText(service.readResults(id, offset, NEVER_ABORTED_SIGNAL)),
        waitForState: (id: string, state: string) =>
          expect.poll(async () => (await service.getRun(id)).state).toBe(state),
        listRunStates: async () => (await service.listRuns()).map(({ state }) => state).reverse(),
      });
    },
  };
}

/** Starts a webhook that responds with each of `statuses` in order, and then with 200. */
export async function startWebhook(...statuses: number[]) {
  const calls = [];
  const server = createServer(async (request, response) => {
    calls.push(await json(request));
    response.writeHead(statuses.shift() ?? 200).end();
  }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  onTestFinished(() => void server.close());
  return { calls, url: `http://127.0.0.1:${server.address().port}/hook/s3cret` };
}
