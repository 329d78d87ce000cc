import { IncomingMessage } from 'node:http';

export const WORKER_LINK_PATH = '/v1/worker-link';

/** Limits Node's `upgrade` event to `WORKER_LINK_PATH`, because Java's client offers an HTTP/2 upgrade by default. */
export class LinkAwareRequest extends IncomingMessage {
  get upgrade(): boolean {
    return this.url?.split('?')[0] === WORKER_LINK_PATH && this.headers.upgrade !== undefined;
  }

  set upgrade(_: boolean) {}
}
