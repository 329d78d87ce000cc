import { createHttpSource } from '../src/connectors/http/source.ts';
import { checkArgument } from './checks.ts';
import type { Flow } from './flow.ts';
import { createSourceFlow } from './sources.ts';

/** Unbounded source of the records sent to `POST /v1/streams/NAME`, on a server or under `millrace run --port`. */
export function fromHttp<T = unknown>(name: string): Flow<T> {
  checkArgument(
    typeof name === 'string' && /^\w[\w.-]{0,99}$/.test(name),
    'The name of fromHttp',
    name,
    'up to 100 letters, digits, "_", "-" and ".", such as "clicks"',
  );
  return createSourceFlow(`fromHttp(${name})`, createHttpSource<T>(name));
}
