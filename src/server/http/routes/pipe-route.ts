/** Streams a request body through a job and returns the results, with backpressure in both directions. */
import { PassThrough } from 'node:stream';
import { z } from 'zod';
import { KB } from '../../../base/settings/units.ts';
import type { Service } from '../../service.ts';
import type { App } from '../app.ts';
import { PIPE_STALL_TIMEOUT_MS } from '../limits.ts';
import { RunFailedError } from '../problems.ts';
import { NDJSON, ResponseStream } from '../response-stream.ts';
import { createTextResponseSchema, NameParams } from '../schemas.ts';

/** Larger than one socket read. Otherwise every read would pause the socket. */
const PIPE_BUFFER_BYTES = 128 * KB;

const schema = {
  summary: "Stream the request's body through a job as its '-'",
  description: "The body is any bytes, and the query holds the job's params. The header Millrace-Run names the run.",
  params: NameParams,
  querystring: z.object({}).catchall(z.string()),
  response: { 200: createTextResponseSchema('One result per line. Truncated if the run fails.', NDJSON) },
};

export function addPipeRoute(app: App, service: Pick<Service, 'runPipe'>): void {
  app.register(async (scope: App) => {
    scope.removeAllContentTypeParsers();
    scope.addContentTypeParser('*', async () => undefined);

    scope.post('/v1/jobs/:name/pipe', { schema }, ({ params, query, raw: body }, reply) => {
      const stream = new ResponseStream(reply, NDJSON);
      // The run may destroy `input` early. The `PassThrough` keeps that from closing the connection.
      const input = body.pipe(new PassThrough({ highWaterMark: PIPE_BUFFER_BYTES }));
      return stream.runProducer(async () => {
        try {
          const { failure } = await service.runPipe(params.name, {
            params: query,
            input,
            signal: stream.signal,
            onStart: (id) => reply.header('millrace-run', id),
            async onResults({ bytes }) {
              // Prevents a deadlock with a client that reads no results until it has sent the entire body.
              const stallTimer = setTimeout(() => body.complete || stream.destroy(), PIPE_STALL_TIMEOUT_MS);
              // If the client has disconnected, `stream.signal` cancels the run.
              await stream.write(bytes).catch(() => {});
              clearTimeout(stallTimer);
            },
          });
          if (failure) throw new RunFailedError(failure);
        } finally {
          // Drain the remaining body, because some clients read the response only after they finish sending.
          body.unpipe(input).resume();
        }
      });
    });
  });
}
