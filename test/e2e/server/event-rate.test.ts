import { expect, test } from 'vitest';
import { createJobSource } from '../../support/cli.ts';
import { readEvents } from '../../support/events.ts';
import { startServer } from '../../support/server.ts';

test('progressMs throttles progress events without dropping the first metrics or the final event', async () => {
  const flow = 'm.once(() => new Promise((resolve) => setTimeout(resolve, 1500, [1])))';
  const server = await startServer({ files: { 'job.ts': createJobSource(flow) } });
  await server.deployJob();
  const response = await server.sendRequest('/v1/events?progressMs=3600000');
  await server.callApi('POST', '/v1/jobs/test/runs');
  let progressCount = 0;
  for await (const { name, data } of readEvents(response)) {
    if (name === 'progress' && data.progress.state === 'running') progressCount++;
    if (name === 'run' && data.run.state === 'succeeded') break;
  }
  expect(progressCount).toBe(1);
});
