/** Encodes like `JSON.stringify`, plus bigints and typed arrays. Throws on values that would be silently altered. */
import { describeValueType } from '../../page/portable.ts';
import { LF, QUOTE } from '../text/chunk.ts';
import {
  createCharacterTable,
  formatIsoDate,
  type TextBuffer,
  type TextEncoder,
  UnwritableValue,
} from '../text/text-buffer.ts';

const UNESCAPED_CHARACTERS = createCharacterTable(
  (character) => character >= ' ' && character !== '"' && character !== '\\',
);
const MAX_DEPTH = 1000;
const MAX_CACHED_KEYS = 4096;
const COMMA = 44;

/** A field name with its quotes and colon, pre-encoded as 32-bit words. */
interface EncodedKey {
  name: string;
  words: number[];
  length: number;
}

function encodeKey(name: string): EncodedKey {
  const text = Buffer.from(`${JSON.stringify(name)}:   `);
  const length = text.length - 3;
  return { name, length, words: Array.from({ length: Math.ceil(length / 4) }, (_, i) => text.readInt32LE(4 * i)) };
}

export class JsonEncoder implements TextEncoder {
  private readonly keyCache = new Map<string, EncodedKey>();
  /** The previous record's keys in write order. The next record is likely to have the same sequence. */
  private readonly recentKeys: EncodedKey[] = [];
  private keyIndex = 0;

  write(records: readonly unknown[], out: TextBuffer): void {
    try {
      for (let i = 0; i < records.length; i++) {
        this.writeValue(records[i], out);
        out.writeByte(LF);
      }
    } catch (error) {
      throw UnwritableValue.toUserError(error, 'JSON');
    }
  }

  writeValue(value: unknown, out: TextBuffer): void {
    this.keyIndex = 0;
    this.writeNestedValue(value, out, 0);
  }

  private writeNestedValue(value: unknown, out: TextBuffer, depth: number): void {
    if (typeof value === 'string') this.writeString(value, out);
    else if (typeof value === 'number') out.writeNumber(value);
    else if (value === null || value === undefined) out.tryWritePlain('null', UNESCAPED_CHARACTERS);
    else if (typeof value === 'object') this.writeObject(value, out, depth);
    else if (typeof value === 'boolean') out.tryWritePlain(value ? 'true' : 'false', UNESCAPED_CHARACTERS);
    else if (typeof value === 'bigint') out.writeText(String(value));
    else throw new UnwritableValue(describeValueType(value));
  }

  private writeString(text: string, out: TextBuffer): void {
    out.writeByte(QUOTE);
    if (out.tryWritePlain(text, UNESCAPED_CHARACTERS)) out.writeByte(QUOTE);
    else {
      out.length--;
      out.writeText(JSON.stringify(text));
    }
  }

  private writeObject(object: object, out: TextBuffer, depth: number): void {
    if (depth > MAX_DEPTH) throw new UnwritableValue(`circular, or nested more than ${MAX_DEPTH} levels deep`);
    const prototype = Object.getPrototypeOf(object);
    if (prototype === Object.prototype || prototype === null)
      this.writeFields(object as Record<string, unknown>, out, depth);
    else if (prototype === Date.prototype) this.writeString(formatIsoDate(object as Date), out);
    else if (Array.isArray(object) || (ArrayBuffer.isView(object) && 'length' in object))
      this.writeArray(object as unknown[], out, depth);
    else throw new UnwritableValue(describeValueType(object));
  }

  private writeFields(object: Record<string, unknown>, out: TextBuffer, depth: number): void {
    let separator = 0x7b;
    let currentName = '';
    try {
      for (const name in object) {
        const value = object[name];
        if (value === undefined) continue;
        currentName = name;
        this.writeKey(separator, name, out);
        separator = COMMA;
        if (typeof value === 'string') this.writeString(value, out);
        else if (typeof value === 'number') out.writeNumber(value);
        else this.writeNestedValue(value, out, depth + 1);
      }
    } catch (error) {
      throw UnwritableValue.prependPath(currentName, error);
    }
    if (separator !== COMMA) out.writeByte(separator);
    out.writeByte(0x7d);
  }

  private writeArray(items: unknown[], out: TextBuffer, depth: number): void {
    out.writeByte(0x5b);
    let i = 0;
    try {
      for (; i < items.length; i++) {
        if (i > 0) out.writeByte(COMMA);
        this.writeNestedValue(items[i], out, depth + 1);
      }
    } catch (error) {
      throw UnwritableValue.prependPath(i, error);
    }
    out.writeByte(0x5d);
  }

  private writeKey(separator: number, name: string, out: TextBuffer): void {
    let key: EncodedKey | undefined = this.recentKeys[this.keyIndex];
    if (key === undefined || key.name !== name) key = this.lookupKey(name);
    this.keyIndex++;
    if (key === undefined) {
      out.writeByte(separator);
      this.writeString(name, out);
      out.writeByte(0x3a);
      return;
    }
    out.ensureCapacity(key.length + 4);
    const { view, length } = out;
    const { words } = key;
    view.setUint8(length, separator);
    for (let i = 0; i < words.length; i++) view.setInt32(length + 1 + 4 * i, words[i], true);
    out.length = length + 1 + key.length;
  }

  private lookupKey(name: string): EncodedKey | undefined {
    if (!this.keyCache.has(name) && this.keyCache.size < MAX_CACHED_KEYS) this.keyCache.set(name, encodeKey(name));
    const key = this.keyCache.get(name);
    if (key && this.keyIndex <= this.recentKeys.length && this.keyIndex < MAX_CACHED_KEYS)
      this.recentKeys[this.keyIndex] = key;
    return key;
  }
}
