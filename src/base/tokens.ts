/** A server's three access tokens. Each is read from an environment variable, or else from an owner-only file. */
import { existsSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { MillraceError } from './errors/errors.ts';
import { runFileOperation } from './errors/file-error.ts';

export const TOKEN_VARIABLES = {
  admin: 'MILLRACE_TOKEN',
  worker: 'MILLRACE_WORKER_TOKEN',
  ingest: 'MILLRACE_INGEST_TOKEN',
} as const;

export type TokenKind = keyof typeof TOKEN_VARIABLES;
export type Tokens = Record<TokenKind, string>;

export const getTokenPath = (kind: TokenKind, stateDir: string): string => join(stateDir, 'tokens', kind);

export function readToken(kind: TokenKind, stateDir: string): string | undefined {
  const [variable, file] = [TOKEN_VARIABLES[kind], getTokenPath(kind, stateDir)];
  const environmentToken = process.env[variable];
  if (!environmentToken && !existsSync(file)) return undefined;
  const token = (environmentToken || runFileOperation(`read ${file}`, () => readFileSync(file, 'utf8'))).trim();
  if (/^[!-~]+$/.test(token)) return token;
  throw new MillraceError('BAD_USAGE', `${environmentToken ? variable : file} does not contain a valid token.`, {
    hint: 'A token is printable ASCII without whitespace, such as the output of "openssl rand -hex 32".',
  });
}

export const generateToken = (): string =>
  process.getBuiltinModule('node:crypto').randomBytes(32).toString('base64url');

function createTokenFile(file: string): string {
  const token = generateToken();
  runFileOperation(`write ${file}`, () => {
    mkdirSync(dirname(file), { recursive: true, mode: 0o700 });
    writeFileSync(file, `${token}\n`, { mode: 0o600, flag: 'wx' });
  });
  return token;
}

/** Returns the server's tokens, generating any that are missing. */
export function ensureTokens(stateDir: string): Tokens {
  const ensureToken = (kind: TokenKind) => readToken(kind, stateDir) ?? createTokenFile(getTokenPath(kind, stateDir));
  const tokens = { admin: ensureToken('admin'), worker: ensureToken('worker'), ingest: ensureToken('ingest') };
  const kindsByToken = Map.groupBy(Object.keys(tokens) as TokenKind[], (kind) => tokens[kind]);
  const duplicateKinds = kindsByToken.values().find((kinds) => kinds.length > 1);
  if (!duplicateKinds) return tokens;
  const origins = duplicateKinds.map((kind) =>
    process.env[TOKEN_VARIABLES[kind]] ? TOKEN_VARIABLES[kind] : getTokenPath(kind, stateDir),
  );
  throw new MillraceError('BAD_USAGE', `The ${duplicateKinds.join(' and ')} tokens are equal, but must differ.`, {
    hint: `Set a distinct token in each of ${origins.join(', ')}.`,
  });
}

const computeSha256 = (text: string) =>
  process.getBuiltinModule('node:crypto').createHash('sha256').update(text).digest();

/** Constant-time comparison. The tokens are hashed first, so their lengths may differ. */
export const isSameToken = (providedToken: string, expectedToken: string): boolean =>
  process.getBuiltinModule('node:crypto').timingSafeEqual(computeSha256(providedToken), computeSha256(expectedToken));
