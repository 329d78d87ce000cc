// Lists the property names in a fixture's stored objects, with a decoder that shares no code with the engine.
import { mkdtempDisposableSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { DatabaseSync } from 'node:sqlite';
import { deserialize } from 'node:v8';
import { zstdDecompressSync } from 'node:zlib';
import { unzipSync } from 'fflate';

const FRAME_HEADER_BYTES = 16;
const PAGE_HEADER_BYTES = 20;
const V8_VERSION_TAG = 0xff;

/** Adds names in the form `parent.name`. Indexes and ports vary between runs, so they are ignored. */
function addNames(names, value, parent) {
  if (value instanceof Uint8Array) addBinaryNames(names, Buffer.from(value), parent);
  else if (Array.isArray(value) || value instanceof Set) for (const item of value) addNames(names, item, parent);
  else if (typeof value === 'object' && value !== null && !ArrayBuffer.isView(value)) {
    for (const [key, field] of Object.entries(value)) {
      const isIndex = /^-?[\d.]+$/.test(key);
      const name = isIndex ? parent : key.replace(/:\d+/, '');
      if (!isIndex) names.add(`${parent}.${name}`);
      addNames(names, field, name);
    }
  }
}

function addShapeNames(names, shape) {
  for (const [name] of shape.fields ?? []) names.add(`page.${name}`);
  const children = [shape.fields?.map(([, field]) => field), shape.items, shape.optional].flat();
  for (const child of children) if (child) addShapeNames(names, child);
}

function addPageNames(names, body) {
  const [shapeBytes, textBytes, charBytes, extraBytes] = [4, 8, 12, 16].map((offset) => body.readUInt32LE(offset));
  addShapeNames(names, JSON.parse(body.toString('utf8', PAGE_HEADER_BYTES, PAGE_HEADER_BYTES + shapeBytes)));
  const extrasOffset = body.length - extraBytes;
  const text = body.toString(charBytes === 1 ? 'latin1' : 'utf16le', extrasOffset - textBytes, extrasOffset);
  const pageNames = new Set([...text.matchAll(/"(\w+)":/g)].map(([, name]) => `.${name}`));
  if (extraBytes > 0) addNames(pageNames, deserialize(body.subarray(extrasOffset)), '');
  // Whether a value is a column, JSON or an extra depends on its batch, so names in a page have no parent.
  for (const name of pageNames) names.add(`page${name.slice(name.lastIndexOf('.'))}`);
}

/** `bytes` may be a V8 value, a sequence of frames, or neither. */
function addBinaryNames(names, bytes, parent) {
  if (bytes[0] === V8_VERSION_TAG && bytes[2] === 'o'.charCodeAt(0)) return addNames(names, deserialize(bytes), parent);
  for (let offset = 0; offset + FRAME_HEADER_BYTES <= bytes.length && bytes[offset] === 1 && bytes[offset + 1] > 0;) {
    const [, kind, codec] = bytes.subarray(offset);
    const end = offset + FRAME_HEADER_BYTES + bytes.readUInt32LE(offset + 4);
    if (end > bytes.length) return;
    const body = bytes.subarray(offset + FRAME_HEADER_BYTES, end);
    if (kind === 1) addPageNames(names, codec === 0 ? body : zstdDecompressSync(body));
    offset = end;
  }
}

function addDatabaseNames(names, files) {
  using directory = mkdtempDisposableSync(join(tmpdir(), 'millrace-names-'));
  for (const name of ['state.db', 'state.db-wal'])
    writeFileSync(join(directory.path, name), files[`.millrace/${name}`] ?? '');
  using database = new DatabaseSync(join(directory.path, 'state.db'));
  for (const { type, name: table } of database.prepare('SELECT type, name FROM sqlite_schema').all()) {
    names.add(`${type} ${table}`);
    if (type !== 'table') continue;
    const query = database.prepare(`SELECT * FROM ${table}`);
    for (const column of query.columns()) names.add(`${table}.${column.name} ${column.type}`);
    for (const [column, value] of query.all().flatMap(Object.entries)) {
      if (['kind', 'state', 'trigger', 'stream', 'log', 'plan'].includes(column))
        names.add(`${table}.${column} = ${JSON.stringify(value)}`);
      if (column === 'zip') addNames(names, JSON.parse(Buffer.from(unzipSync(value)['manifest.json'])), column);
      else addNames(names, typeof value === 'string' && value.startsWith('{') ? JSON.parse(value) : value, column);
    }
  }
}

/** `files` maps each relative path in the fixture to its contents. */
export function listStoredNames(files) {
  const names = new Set();
  addDatabaseNames(names, files);
  for (const [path, bytes] of Object.entries(files)) {
    if (/^(\.millrace\/checkpoints|spool)\//.test(path)) addNames(names, bytes, 'file');
    else if (path === 'spool-plan.v8') addNames(names, deserialize(bytes), 'plan');
    else if (path.startsWith('.millrace/rejects/'))
      for (const line of Buffer.from(bytes).toString().split('\n').slice(0, -1))
        addNames(names, JSON.parse(line), 'reject');
  }
  return names;
}
