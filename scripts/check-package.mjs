// Installs the package outside the checkout, from `npm pack` and from a git URL, and uses it as a user would.
import { cpSync, existsSync, mkdtempDisposableSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { CHECKS } from './check-package/checks.mjs';
import { createShell } from './check-package/shell.mjs';

const CHECKOUT = join(import.meta.dirname, '..');

/** Creates a git repository from the working tree, so that uncommitted changes are checked too. */
function createGitRepository(checkoutShell, directory) {
  const names = checkoutShell
    .runCommand('git', 'ls-files', '-z', '--cached', '--others', '--exclude-standard')
    .stdout.split('\0');
  for (const name of names.filter((fileName) => fileName && existsSync(join(CHECKOUT, fileName))))
    cpSync(join(CHECKOUT, name), join(directory, name));
  const { runCommand } = createShell(directory);
  runCommand('git', 'init', '--quiet');
  runCommand('git', 'add', '--all');
  runCommand(
    'git',
    '-c',
    'user.name=check',
    '-c',
    'user.email=check@example.com',
    'commit',
    '--no-gpg-sign',
    '-m',
    'Check',
  );
  return `git+${pathToFileURL(directory)}`;
}

function packTarball(checkoutShell, directory) {
  const [{ filename }] = JSON.parse(
    checkoutShell.runCommand('npm', 'pack', '--json', '--pack-destination', directory).stdout,
  );
  return join(directory, filename);
}

async function installPackage(title, spec, directory) {
  cpSync(join(CHECKOUT, 'scripts/check-package/project'), directory, { recursive: true });
  writeFileSync(join(directory, 'package.json'), '{ "private": true, "type": "module" }');
  const shell = createShell(directory);
  const install = await shell.runCommandAsync('npm', 'install', '--no-audit', '--no-fund', '--prefer-offline', spec);
  return { ...shell, title, directory, install };
}

async function checkProject(project) {
  console.log(`${project.title}: ${project.install.stdout.trim()}`);
  for (const [name, runCheck] of Object.entries(CHECKS)) {
    try {
      await runCheck(project);
      console.log(`  ok    ${name}`);
    } catch (error) {
      process.exitCode = 1;
      console.log(`  FAIL  ${name}\n${error.message}`);
    }
  }
}

const checkoutShell = createShell(CHECKOUT);
using tempDirectory = mkdtempDisposableSync(join(tmpdir(), 'millrace-package-'));
const specs = {
  pack: packTarball(checkoutShell, tempDirectory.path),
  git: createGitRepository(checkoutShell, join(tempDirectory.path, 'repository')),
};
// Installs are network-bound, so they run concurrently. Both finish before the directory is removed.
const installs = Object.entries(specs).map(([kind, spec]) =>
  installPackage(`Node ${process.version}, from ${kind}`, spec, join(tempDirectory.path, kind)),
);
await Promise.allSettled(installs);
for (const project of await Promise.all(installs)) await checkProject(project);
