/**
 * TLS-PSK between workers on different hosts. The key is derived from the execution's token, which only the coordinator
 * and that execution's workers have, so it authenticates both peers without certificates.
 */
import type { ConnectionOptions, TlsOptions } from 'node:tls';

const TLS_OPTIONS = { ciphers: 'TLS_AES_128_GCM_SHA256', minVersion: 'TLSv1.3' } as const;

const deriveKey = (token: string) =>
  process.getBuiltinModule('node:crypto').createHash('sha256').update(token).digest();

export const createServerTlsOptions = (token: string): TlsOptions => ({
  ...TLS_OPTIONS,
  pskCallback: () => deriveKey(token),
});

export const createClientTlsOptions = (token: string): ConnectionOptions => ({
  ...TLS_OPTIONS,
  pskCallback: () => ({ psk: deriveKey(token), identity: 'millrace' }),
  // A server without the pre-shared key could present a certificate instead, so no certificate is trusted.
  ca: [],
  checkServerIdentity: (_name, certificate) =>
    certificate?.raw ? new Error('the worker presented a certificate instead of the pre-shared key') : undefined,
});
