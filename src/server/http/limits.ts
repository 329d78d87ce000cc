import { MB } from '../../base/settings/units.ts';
import { MAX_BUNDLE_BYTES } from '../../cluster/deployment.ts';

export const MAX_BODY_BYTES = 1 * MB;
/** The maximum size of a deploy request: a base64-encoded bundle plus params and settings. */
export const MAX_DEPLOY_BYTES = Math.ceil((MAX_BUNDLE_BYTES * 4) / 3) + MAX_BODY_BYTES;
export const MAX_EVENT_READERS = 256;
export const MAX_UNREAD_EVENT_BYTES = 1 * MB;
/** How long a /pipe client may go without reading results while it is still sending the request body. */
export const PIPE_STALL_TIMEOUT_MS = 120_000;
/** The maximum size of an ingest request body, both before and after decompression. */
export const MAX_INGEST_BODY_BYTES = 8 * MB;
export const MAX_INGEST_DEPTH = 64;
export const MAX_IDEMPOTENCY_KEY_LENGTH = 255;
export const INGEST_TIMEOUT_MS = 120_000;
/** The maximum total size of all in-flight ingest request bodies. */
export const MAX_BUFFERED_INGEST_BYTES = 256 * MB;
