/** Separate from source.ts, so that the public types do not depend on the optional NATS client packages. */
import type { InvalidRecordOptions } from '../text/invalid-line-handler.ts';

export interface FromNatsOptions extends InvalidRecordOptions {
  stream: string;
  /** Reads only the messages on this subject, which may contain wildcards. */
  subject?: string;
}
