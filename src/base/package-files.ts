import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { dirname, isAbsolute, join } from 'node:path';

let packageRoot: string | undefined;

/** Resolves `path` against the package root, whether the caller runs from source or from a bundle. */
export function resolvePackagePath(path: string): string {
  // In a CommonJS bundle, `import.meta.url` is a file path in dist/, which avoids loading Node's module resolver.
  const moduleUrl = import.meta.url;
  packageRoot ??= dirname(isAbsolute(moduleUrl) ? dirname(moduleUrl) : createRequire(moduleUrl).resolve('#package'));
  return join(packageRoot, path);
}

export const readPackageVersion = (): string =>
  JSON.parse(readFileSync(resolvePackagePath('package.json'), 'utf8')).version;
