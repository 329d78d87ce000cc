/** Ingest route for `fromHttp`, on a server and under `millrace run`. Status 200 means that all records are durable. */
import { crc32 } from 'node:zlib';
import { z } from 'zod';
import { MillraceError } from '../../../base/errors/errors.ts';
import { formatBytes, formatCount } from '../../../base/settings/units.ts';
import type { StreamLog } from '../../../store/stream-log.ts';
import type { App } from '../app.ts';
import { parseRecordChunks, readIngestBody } from '../ingest-body.ts';
import { MAX_BUFFERED_INGEST_BYTES, MAX_IDEMPOTENCY_KEY_LENGTH } from '../limits.ts';
import { NDJSON } from '../response-stream.ts';
import { NameParams } from '../schemas.ts';

const schema = {
  summary: 'Post records to a job that reads fromHttp',
  description: `The body is ${NDJSON}, under any Content-Type, and may be gzipped. It is stored atomically and is durable before the response is sent. The ingest token is sufficient.`,
  params: NameParams,
  headers: z.looseObject({
    'idempotency-key': z
      .string()
      .min(1)
      .max(MAX_IDEMPOTENCY_KEY_LENGTH)
      .optional()
      .describe('Requests with the same key are stored once.'),
  }),
  response: { 200: z.object({ records: z.int(), isRepeat: z.boolean() }) },
};

const createOverloadError = (requiredBytes: number) =>
  new MillraceError(
    'TOO_MANY',
    `Pending ingest requests require ${formatCount(requiredBytes)} bytes of buffer, which exceeds the limit of ${formatBytes(MAX_BUFFERED_INGEST_BYTES)}.`,
    {
      hint: 'Retry the request after the Retry-After delay.',
    },
  );

/** `service.getIngestLog` must throw if no stream is named `name`. */
export function addIngestRoute(app: App, service: { getIngestLog(name: string): Pick<StreamLog, 'append'> }): void {
  let bufferedBytes = 0;
  app.register(async (scope: App) => {
    scope.removeAllContentTypeParsers();
    scope.addContentTypeParser('*', async () => undefined);

    const config = { token: 'ingest', isFrequent: true } as const;
    scope.post('/v1/streams/:name', { schema, config }, async ({ params, headers, raw }) => {
      const log = service.getIngestLog(params.name);
      let requestBytes = 0;
      const reserveBytes = (byteCount: number) => {
        if (bufferedBytes + byteCount > MAX_BUFFERED_INGEST_BYTES) throw createOverloadError(bufferedBytes + byteCount);
        requestBytes += byteCount;
        bufferedBytes += byteCount;
      };
      try {
        const chunks = parseRecordChunks(await readIngestBody(raw, reserveBytes));
        const key = headers['idempotency-key'];
        const computeChecksum = () => chunks.reduce((crc, { bytes }) => crc32(bytes, crc), 0);
        const identity = key === undefined ? undefined : { key, checksum: computeChecksum() };
        const { isRepeat } = await log.append({ chunks, identity });
        return { records: chunks.reduce((sum, { count }) => sum + count, 0), isRepeat };
      } finally {
        bufferedBytes -= requestBytes;
      }
    });
  });
}
