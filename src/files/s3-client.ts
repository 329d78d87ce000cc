/** S3 requests through the AWS SDK, which is loaded lazily and uses the default credential provider chain. */
import { createRequire } from 'node:module';
import type { S3 } from '@aws-sdk/client-s3';
import { addJitter, createExponentialBackoff, Retrier } from '../base/async/retrier.ts';
import { getErrorMessage, isMillraceError, MillraceError } from '../base/errors/errors.ts';

export interface S3Location {
  Bucket: string;
  Key: string;
}

interface S3Error {
  name?: string;
  code?: string;
  $metadata?: { httpStatusCode?: number; clockSkewCorrected?: boolean };
}

/** The backoff delays total about 13 seconds. */
const MAX_ATTEMPTS = 8;
const getBackoffMs = createExponentialBackoff(100);
const CONNECT_TIMEOUT_MS = 10_000;
/** Long enough for copying or completing a large object, during which S3 sends only periodic whitespace. */
const SOCKET_TIMEOUT_MS = 60_000;
/** By default the SDK queues requests beyond 50 sockets, against the connect timeout. Callers limit concurrency. */
const AGENT_OPTIONS = { maxSockets: Infinity };
export const NOT_IMPLEMENTED = 501;

const CREDENTIALS_HINT = 'Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.';
const KNOWN_ERRORS: Record<string, [cause: string, hint: string]> = {
  NoSuchBucket: ['there is no such bucket', 'Check the bucket name, and AWS_ENDPOINT_URL if the service is not AWS.'],
  NoSuchKey: ['there is no such object', 'Check the URL.'],
  InvalidAccessKeyId: ['the access key is unknown', CREDENTIALS_HINT],
  SignatureDoesNotMatch: ['the secret key is wrong', CREDENTIALS_HINT],
  ExpiredToken: ['the credentials have expired', CREDENTIALS_HINT],
  CredentialsProviderError: ['no credentials were found', CREDENTIALS_HINT],
  AccessDenied: ['access is denied', `${CREDENTIALS_HINT} Then check the bucket's policy.`],
  KeyTooLongError: ['the key exceeds 1,024 bytes', 'Use a shorter prefix, or shorter values in partitionBy.'],
  InvalidObjectState: ['the object is archived', 'Restore the object from its archive storage class first.'],
};

export const getHttpStatus = (error: unknown): number | undefined => (error as S3Error).$metadata?.httpStatusCode;

export const computeMd5 = (content: Uint8Array | string): string =>
  process.getBuiltinModule('node:crypto').hash('md5', content, 'base64');

export function parseS3Url(url: string): S3Location {
  const [, Bucket, Key = ''] = /^s3:\/\/([\w.-]+)(?:\/(.*))?$/s.exec(url) ?? [];
  if (Bucket) return { Bucket, Key };
  // The message omits `url`, which may contain a secret key before an @.
  throw new MillraceError('BAD_JOB', 'An s3:// URL does not start with the name of a bucket.', {
    hint: 'Use the format s3://bucket/key, and set credentials in environment variables.',
  });
}

let cached: { environment: string; client: S3 } | undefined;

function getClient(): S3 {
  const { env } = process;
  // The SDK's deprecation warning applies to later SDK versions, which the dependency range excludes.
  env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED ??= 'true';
  const environment = JSON.stringify(Object.entries(env).filter(([name]) => name.startsWith('AWS_')));
  if (cached?.environment === environment) return cached.client;
  const { S3 } = createRequire(import.meta.url)('@aws-sdk/client-s3') as typeof import('@aws-sdk/client-s3');
  const client = new S3({
    // If the bucket is in another region, the SDK follows the redirect.
    region: env.AWS_REGION || env.AWS_DEFAULT_REGION || 'us-east-1',
    followRegionRedirects: true,
    forcePathStyle: Boolean(env.AWS_ENDPOINT_URL_S3 || env.AWS_ENDPOINT_URL),
    // The SDK does not retry a truncated response body, so `callS3` handles all retries.
    maxAttempts: 1,
    // Many S3-compatible services reject the newer checksums. The request signature already covers the payload.
    requestChecksumCalculation: 'WHEN_REQUIRED',
    responseChecksumValidation: 'WHEN_REQUIRED',
    requestHandler: {
      connectionTimeout: CONNECT_TIMEOUT_MS,
      socketTimeout: SOCKET_TIMEOUT_MS,
      httpAgent: AGENT_OPTIONS,
      httpsAgent: AGENT_OPTIONS,
    },
  });
  // The SDK always sends only a CRC-32 for DeleteObjects, but many services require Content-MD5.
  client.middlewareStack.add(
    (next, { commandName }) =>
      (args) => {
        const { headers, body } = args.request as { headers: Record<string, string>; body: string };
        if (commandName === 'DeleteObjectsCommand') headers['content-md5'] = computeMd5(body);
        return next(args);
      },
    { step: 'build' },
  );
  cached = { environment, client };
  return client;
}

function isTransientError(error: unknown): boolean {
  const { name = '', code, $metadata } = error as S3Error;
  const status = getHttpStatus(error);
  // After a clock skew error, the SDK signs the next request with the service's time.
  if ($metadata?.clockSkewCorrected || name === 'RequestTimeout' || name === 'OperationAborted') return true;
  if (Object.hasOwn(KNOWN_ERRORS, name) || code === 'ENOTFOUND' || status === NOT_IMPLEMENTED) return false;
  // A copy or a multipart completion can return an error in the body of an HTTP 200 response.
  return status === undefined || status < 300 || status >= 500 || status === 429;
}

/** Retries `operation`, which must be idempotent, on transient errors. `action` follows "Cannot" in the message. */
export async function callS3<T>(action: string, operation: (s3: S3) => Promise<T>): Promise<T> {
  const retrier = new Retrier({
    isRetryable: (error) => !isMillraceError(error) && isTransientError(error),
    getDelayMs: (failureCount) => addJitter(getBackoffMs(failureCount)),
    maxAttempts: MAX_ATTEMPTS,
  });
  try {
    return await retrier.run(() => operation(getClient()));
  } catch (error) {
    if (isMillraceError(error)) throw error;
    const { name = '', code } = error as S3Error;
    const [cause, hint] = KNOWN_ERRORS[name] ?? [
      (getErrorMessage(error) || code || name).replace(/\.$/, ''),
      'Check the network, and AWS_ENDPOINT_URL if the service is not AWS.',
    ];
    // The SDK's error is not attached as `cause`, because it can contain the access key.
    throw new MillraceError('FILE_ERROR', `Cannot ${action}: ${cause}.`, { hint });
  }
}
