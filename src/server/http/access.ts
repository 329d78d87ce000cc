/** Access control: token checks, and `Host` and `Origin` checks against DNS rebinding and cross-origin requests. */
import type { X509Certificate } from 'node:crypto';
import type { IncomingHttpHeaders } from 'node:http';
import { isIP } from 'node:net';
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { isLoopback } from '../../base/server-address.ts';
import { isSameToken, TOKEN_VARIABLES, type TokenKind, type Tokens } from '../../base/tokens.ts';

export interface AccessOptions {
  tokens: Tokens;
  /** The address that the server listens on. */
  host: string;
  /** Additional host names accepted in the `Host` header. */
  allowedHosts: string[];
  certificate?: X509Certificate;
}

const parseUrl = (text: string) => (URL.canParse(text) ? new URL(text) : undefined);

function isAllowedHostname({ host, allowedHosts, certificate }: AccessOptions, hostname: string): boolean {
  if (isLoopback(hostname) || [host, ...allowedHosts].some((allowedHost) => allowedHost.toLowerCase() === hostname))
    return true;
  // DNS rebinding needs a host name, so a non-loopback server, which cannot list its IP addresses, accepts any.
  if (isIP(hostname.replace(/^\[|\]$/g, ''))) return !isLoopback(host);
  return certificate?.checkHost(hostname) !== undefined;
}

export function checkHostAndOrigin(access: AccessOptions, { host = '', origin }: IncomingHttpHeaders): void {
  const hostUrl = parseUrl(`http://${host}`);
  if (!hostUrl || !isAllowedHostname(access, hostUrl.hostname)) {
    throw new MillraceError('FORBIDDEN', `This server does not accept the Host header ${inspectValue(host)}.`, {
      hint: 'To accept this host name, start the server with --allow-host NAME.',
    });
  }
  if (origin === undefined || parseUrl(origin)?.host === host.toLowerCase()) return;
  throw new MillraceError(
    'FORBIDDEN',
    `This server does not accept cross-origin requests from ${inspectValue(origin)}.`,
    {
      hint: 'Call the API from your own back end, which can keep the token secret.',
    },
  );
}

export function checkToken(
  { tokens }: AccessOptions,
  kind: TokenKind,
  { authorization = '' }: IncomingHttpHeaders,
): void {
  const [, providedToken = ''] = /^Bearer +(\S+)$/i.exec(authorization) ?? [];
  if (isSameToken(providedToken, tokens[kind]) || (kind === 'ingest' && isSameToken(providedToken, tokens.admin)))
    return;
  throw new MillraceError('UNAUTHORIZED', `The ${kind} token is ${providedToken ? 'invalid' : 'missing'}.`, {
    hint: `The token is in tokens/${kind} in the server's state.dir. Set ${TOKEN_VARIABLES[kind]} to it, or send it as "Authorization: Bearer TOKEN".`,
  });
}
