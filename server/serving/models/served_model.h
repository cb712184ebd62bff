#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "server/engine/engine.h"
#include "server/model/model.h"
#include "server/text/model_text.h"

namespace bitsift::serving {

// A loaded model under its name, with the engine that runs it. All methods are thread-safe.
class ServedModel {
 public:
  ServedModel(std::string name, std::unique_ptr<model::Model> model,
              std::optional<text::ModelText> text, engine::EngineOptions options = {})
      : name_(std::move(name)),
        model_(std::move(model)),
        text_(std::move(text)),
        engine_(*model_, this->text(), std::move(options)) {}

  const std::string& name() const { return name_; }
  const model::ModelInfo& info() const { return model_->info(); }
  const model::StepLimits& limits() const { return engine_.limits(); }
  // Null for a model with no tokenizer.
  const text::ModelText* text() const { return text_ ? &*text_ : nullptr; }
  engine::Engine& engine() { return engine_; }

 private:
  std::string name_;
  std::unique_ptr<model::Model> model_;
  std::optional<text::ModelText> text_;
  engine::Engine engine_;  // last, so that it stops first
};

}  // namespace bitsift::serving
