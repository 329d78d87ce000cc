/** Resolves a client's server URLs, and checks that the token can be sent to them securely. */
import { isIPv4 } from 'node:net';
import { MillraceError } from './errors/errors.ts';

export const DEFAULT_HOST = '127.0.0.1';
export const DEFAULT_PORT = 7420;

export const isLoopback = (host: string): boolean =>
  ['localhost', '::1', '[::1]'].includes(host) || (isIPv4(host) && host.startsWith('127.'));

/** Describes why `url` is not a server URL. The text is never quoted, because it may contain a password. */
function describeInvalidUrl(url: URL | undefined): string {
  if (!url) return 'is not a valid URL';
  return /^https?:$/.test(url.protocol) ? `(${url.origin}) contains credentials` : 'has an unsupported scheme';
}

/** Parses the comma-separated `urlList`. Throws for a non-loopback `http:` URL unless `insecure` is set. */
export function parseServerUrls(urlList: string | undefined, insecure = false): URL[] {
  const effectiveList = urlList || process.env.MILLRACE_SERVER || `http://${DEFAULT_HOST}:${DEFAULT_PORT}`;
  const parameterName = urlList ? 'the server option' : 'MILLRACE_SERVER';
  return effectiveList.split(',').map((text, index) => {
    const url = URL.canParse(text) ? new URL(text) : undefined;
    if (!url || !/^https?:$/.test(url.protocol) || url.username || url.password) {
      throw new MillraceError('BAD_USAGE', `Address ${index + 1} in ${parameterName} ${describeInvalidUrl(url)}.`, {
        hint: `Expected comma-separated http:// or https:// URLs with no password or user name, such as http://${DEFAULT_HOST}:${DEFAULT_PORT}.`,
      });
    }
    if (url.protocol === 'https:' || insecure || isLoopback(url.hostname)) return url;
    throw new MillraceError('BAD_USAGE', `The token would be sent to ${url.origin} unencrypted.`, {
      hint: 'Use https://, or add --insecure on a network that you trust.',
    });
  });
}
