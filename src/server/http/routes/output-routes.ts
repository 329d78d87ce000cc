/** Routes for a run's results, logs and rejects. Results and logs can be resumed from a line `offset`. */
import type { FastifyReply } from 'fastify';
import { z } from 'zod';
import type { LineChunk } from '../../../client/api-types.ts';
import type { Service } from '../../service.ts';
import type { App } from '../app.ts';
import { hasHttpStatus, RunFailedError, toProblem } from '../problems.ts';
import { EVENT_STREAM, formatEvent, NDJSON, ResponseStream } from '../response-stream.ts';
import { createTextResponseSchema, IdParams, LastEventIdHeaders, OffsetQuery } from '../schemas.ts';

const PLAIN_TEXT = 'text/plain; charset=utf-8';

interface OutputSource {
  contentType: string;
  isLive: boolean;
  read(signal: AbortSignal): AsyncIterable<LineChunk>;
}

/** Formats lines as server-sent events whose id is the resume offset. Lines beyond `count` (notices) have no id. */
function formatLineEvents({ offset, count, bytes }: LineChunk, contentType: string): string {
  const lines = Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length).toString().split('\n').slice(0, -1);
  const formatLine = (line: string, index: number) =>
    formatEvent(contentType === NDJSON ? line : JSON.stringify(line), {
      id: index < count ? offset + index + 1 : undefined,
    });
  return lines.map(formatLine).join('');
}

function sendOutput(reply: FastifyReply, { contentType, isLive, read }: OutputSource): Promise<void> {
  const acceptsEvents = reply.request.headers.accept?.includes(EVENT_STREAM);
  const stream = new ResponseStream(reply, acceptsEvents ? EVENT_STREAM : contentType);
  if (isLive || acceptsEvents) stream.open();
  return stream.runProducer(async () => {
    try {
      for await (const chunk of read(stream.signal))
        await stream.write(acceptsEvents ? formatLineEvents(chunk, contentType) : chunk.bytes);
      if (acceptsEvents) stream.push(formatEvent('{}', { name: 'end' }));
    } catch (error) {
      if (acceptsEvents && !stream.signal.aborted)
        stream.push(formatEvent(JSON.stringify({ error: toProblem(error, reply.request)[1] }), { name: 'error' }));
      throw error;
    }
  });
}

export function addOutputRoutes(
  app: App,
  service: Pick<Service, 'getRun' | 'readResults' | 'readLogs' | 'readRejects'>,
): void {
  const isRunLive = async (id: string) => (await service.getRun(id)).finishedAt === null;

  async function* readRunResults(id: string, offset: number, signal: AbortSignal): AsyncGenerator<LineChunk> {
    try {
      yield* service.readResults(id, offset, signal);
    } catch (error) {
      if (signal.aborted || hasHttpStatus(error)) throw error;
      const { failure } = await service.getRun(id);
      throw failure ? new RunFailedError(failure) : error;
    }
  }

  app.get(
    '/v1/runs/:id/results',
    {
      schema: {
        summary: "Stream a run's results until it ends",
        params: IdParams,
        querystring: OffsetQuery,
        headers: LastEventIdHeaders,
        response: {
          200: createTextResponseSchema(
            'One record per line or event. Truncated if the run fails.',
            NDJSON,
            EVENT_STREAM,
          ),
        },
      },
    },
    async ({ params: { id }, query, headers }, reply) =>
      sendOutput(reply, {
        contentType: NDJSON,
        isLive: await isRunLive(id),
        read: (signal) => readRunResults(id, headers['last-event-id'] ?? query.offset ?? 0, signal),
      }),
  );

  app.get(
    '/v1/runs/:id/logs',
    {
      schema: {
        summary: "A run's log",
        params: IdParams,
        querystring: OffsetQuery.extend({
          follow: z.stringbool().optional().describe('Keep streaming until the run finishes.'),
        }),
        headers: LastEventIdHeaders,
        response: {
          200: createTextResponseSchema(
            'Lines of text, or events that each hold one as JSON.',
            PLAIN_TEXT,
            EVENT_STREAM,
          ),
        },
      },
    },
    async ({ params: { id }, query: { offset = 0, follow = false }, headers }, reply) =>
      sendOutput(reply, {
        contentType: PLAIN_TEXT,
        isLive: await isRunLive(id),
        read: (signal) => service.readLogs(id, headers['last-event-id'] ?? offset, { follow }, signal),
      }),
  );

  app.get(
    '/v1/runs/:id/rejects',
    {
      schema: {
        summary: "A run's rejected records",
        params: IdParams,
        response: { 200: createTextResponseSchema('One record per line.', NDJSON) },
      },
    },
    ({ params }, reply) => {
      const stream = new ResponseStream(reply, NDJSON);
      return stream.runProducer(async () => {
        for await (const bytes of service.readRejects(params.id)) await stream.write(bytes);
      });
    },
  );
}
