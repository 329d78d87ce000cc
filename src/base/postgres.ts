/** PostgreSQL helpers shared by the connector and the store: driver loading and URL redaction. */
import type * as pg from 'pg';
import { getErrorMessage } from './errors/errors.ts';
import { createPackageLoader } from './optional-package.ts';

export const POSTGRES_URL_HINT = 'a URL such as postgres://user:password@host:5432/database';

export const loadPostgresDriver = createPackageLoader<typeof pg>('pg');

/** Returns the host, port and database of `url`, or `undefined` if it is not a PostgreSQL URL. */
export function getPostgresAddress(url: unknown): string | undefined {
  if (typeof url !== 'string' || !/^postgres(ql)?:\/\//.test(url)) return undefined;
  // A Unix socket URL has no host, which the URL parser accepts only if there is no user name.
  const parsed = URL.parse(url.replace('@/', '@localhost/'));
  // An extra @ means that part of the password would be parsed as the host or the database.
  if (!parsed || /^[^?]*@|\?[^=]*@|#/.test(parsed.pathname + parsed.search + parsed.hash)) return undefined;
  return `${parsed.searchParams.get('host') ?? parsed.host}${parsed.pathname}`;
}

/** Unlike psql, `pg` uses TLS only if configured, and then verifies the certificate even with sslmode=require. */
export function getPostgresTlsHint(error: unknown): string | undefined {
  const message = getErrorMessage(error);
  if (/^(self.signed cert|unable to (verify|get)|certificate has|Hostname\/IP does not)/.test(message))
    return "Use the host name on the server's certificate, and add sslrootcert=FILE to the URL for its certificate authority.";
  if (/^no pg_hba.conf entry.*(no encryption|SSL off)/.test(message))
    return 'Add sslmode=verify-full to the URL, or allow this host in pg_hba.conf.';
  if (/does not support SSL/.test(message)) return 'Set ssl=on in postgresql.conf, or remove sslmode from the URL.';
  return undefined;
}
