/** Runs the real SDK against a mock server, for responses that AWS and other services send but SeaweedFS does not. */
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { createServer, type IncomingMessage } from 'node:http';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { afterEach, expect, onTestFinished, test, vi } from 'vitest';
import { createDeferred } from '../../../src/base/async/deferred.ts';
import { s3 } from '../../../src/files/s3.ts';
import { createTempDirectory } from '../../support/files.ts';

type MockResponse = [status: number, body?: string, headers?: Record<string, string>];
type MockRequest = Pick<IncomingMessage, 'method' | 'headers'> & { query: URLSearchParams; body: string };

const GB = 2 ** 30;
const createErrorResponse = (status: number, code: string): MockResponse => [
  status,
  `<Error><Code>${code}</Code><Message>${code}</Message></Error>`,
];
const COMPLETED_RESPONSE: MockResponse = [
  200,
  '<CompleteMultipartUploadResult><ETag>e</ETag></CompleteMultipartUploadResult>',
];
const PENDING_FILE = { path: 's3://bucket/key', handle: 'u', mark: 'upload-token', tags: ['e'] };

afterEach(() => vi.unstubAllEnvs());

async function startMockS3(
  handleRequest: (request: MockRequest) => MockResponse | Promise<MockResponse>,
): Promise<void> {
  const server = createServer(async (request, response) => {
    const { method, headers, url } = request;
    const query = new URLSearchParams(url.split('?')[1]);
    const [status, body, responseHeaders] = await handleRequest({ method, headers, query, body: await text(request) });
    response.writeHead(status, responseHeaders).end(body);
  }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  onTestFinished(() => server.close().closeAllConnections());
  for (const name of Object.keys(process.env)) if (name.startsWith('AWS_')) vi.stubEnv(name, undefined);
  vi.stubEnv('AWS_ENDPOINT_URL', `http://127.0.0.1:${server.address().port}`);
  vi.stubEnv('AWS_ACCESS_KEY_ID', 'id');
  vi.stubEnv('AWS_SECRET_ACCESS_KEY', 'secret');
  vi.stubEnv('AWS_EC2_METADATA_DISABLED', 'true');
  for (const name of ['AWS_CONFIG_FILE', 'AWS_SHARED_CREDENTIALS_FILE'])
    vi.stubEnv(name, join(createTempDirectory(), 'none'));
}

/** Moves an object of `size` bytes, and returns the requests that the mock received. */
async function moveObject(size: number, failingPart?: number) {
  const observed = { copiedBytes: 0, partCount: 0, listedPartCount: 0, deletes: [] as string[] };
  await startMockS3(({ method, headers, query, body }) => {
    if (method === 'DELETE') {
      observed.deletes.push(query.has('uploadId') ? 'upload' : 'source');
      return [204];
    }
    if (query.has('uploads'))
      return [200, '<InitiateMultipartUploadResult><UploadId>u</UploadId></InitiateMultipartUploadResult>'];
    if (method === 'POST') {
      observed.listedPartCount = body.split('<Part>').length - 1;
      return COMPLETED_RESPONSE;
    }
    const [from = 0, lastByte = size - 1] = String(headers['x-amz-copy-source-range']).match(/\d+/g)?.map(Number) ?? [];
    const isTooSmall = lastByte - from + 1 < 5 * 2 ** 20 && lastByte < size - 1;
    if (from !== observed.copiedBytes || lastByte - from >= 5 * GB || isTooSmall)
      return createErrorResponse(400, 'InvalidRequest');
    if (++observed.partCount > 10_000 || observed.partCount === failingPart)
      return createErrorResponse(400, 'InvalidArgument');
    observed.copiedBytes = lastByte + 1;
    return [200, '<CopyPartResult><ETag>e</ETag></CopyPartResult>'];
  });
  const error = await s3.move({ path: 's3://bucket/from', size, modifiedMs: 0 }, 's3://bucket/to').catch(String);
  return { ...observed, error };
}

test('a copy of more than 5GB uses a multipart upload within the S3 part limits', async () => {
  const { copiedBytes, partCount, listedPartCount, deletes, error } = await moveObject(6 * GB + 1);
  expect([error, copiedBytes, listedPartCount, deletes]).toEqual([undefined, 6 * GB + 1, partCount, ['source']]);
});

test('a copy that fails keeps its source, and leaves no upload', async () => {
  expect(await moveObject(6 * GB, 2)).toMatchObject({
    deletes: ['upload'],
    error: expect.stringContaining('Cannot write'),
  });
});

test('a batch of deletes has an MD5, and is retried if an HTTP 200 response reports a failed key', async () => {
  const results = ['<Error><Key>f/a</Key><Code>InternalError</Code></Error>', ''];
  await startMockS3(({ method, headers, query, body }) => {
    if (method === 'HEAD') return [404];
    if (query.has('uploads')) return [200, '<ListMultipartUploadsResult></ListMultipartUploadsResult>'];
    if (method === 'GET') return [200, '<ListBucketResult><Contents><Key>f/é</Key></Contents></ListBucketResult>'];
    if (headers['content-md5'] !== createHash('md5').update(body).digest('base64'))
      return createErrorResponse(400, 'MissingContentMD5');
    return [200, `<DeleteResult>${results.shift()}</DeleteResult>`];
  });
  await s3.remove('s3://bucket/f');
  expect(results).toEqual([]);
});

test('a clock skew error is retried', async () => {
  const now = new Date(Date.now() + 3_600_000);
  await startMockS3(({ headers }) => {
    const signedAtMs = Date.parse(String(headers['x-amz-date']).replace(/(....)(..)(..T..)(..)/, '$1-$2-$3:$4:'));
    const [status, body] =
      Math.abs(signedAtMs - +now) > 900_000 ? createErrorResponse(403, 'RequestTimeTooSkewed') : COMPLETED_RESPONSE;
    return [status, body, { date: now.toUTCString() }];
  });
  await expect(s3.publish(PENDING_FILE)).resolves.toBeUndefined();
});

test.each([
  ['ExpiredToken', 'the credentials have expired'],
  ['KeyTooLongError', 'the key exceeds 1,024 bytes'],
])('%s is reported, although the HEAD response has no body', async (code, cause) => {
  await startMockS3(() => createErrorResponse(400, code));
  await expect(s3.stat('s3://bucket/key')).rejects.toThrow(cause);
});

test('a repeated upload completion retries a throttled HEAD request', async () => {
  const headResponses: MockResponse[] = [[503], [200, '', { 'x-amz-meta-millrace': 'upload-token' }]];
  await startMockS3(({ method }) =>
    method === 'HEAD' ? headResponses.shift() : createErrorResponse(404, 'NoSuchUpload'),
  );
  await expect(s3.publish(PENDING_FILE)).resolves.toBeUndefined();
});

test('a service without conditional writes still completes an upload', async () => {
  await startMockS3(({ headers }) =>
    headers['if-none-match'] ? createErrorResponse(501, 'NotImplemented') : COMPLETED_RESPONSE,
  );
  await expect(s3.publish({ ...PENDING_FILE, mustBeNew: true })).resolves.toBeUndefined();
});

test('requests do not queue for a socket, which would exceed the connect timeout', async () => {
  const sharedResponse = createDeferred<MockResponse>();
  let openRequestCount = 0;
  await startMockS3(() => {
    if (++openRequestCount === 60) sharedResponse.resolve([404]);
    return sharedResponse.promise;
  });
  const statResults = Promise.all(Array.from({ length: 60 }, () => s3.stat('s3://bucket/key')));
  expect(await statResults).toEqual(Array(60).fill(undefined));
  expect(openRequestCount).toBe(60);
});
